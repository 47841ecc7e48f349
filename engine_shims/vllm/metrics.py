"""The connector's counts, in vLLM's log and among its Prometheus metrics."""

from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.v1.metrics.utils import create_metric_per_engine

_COUNTERS = {
    "loaded_bytes": "Bytes that the ranks loaded from ucmd.",
    "layer_wise_loads": "Loads that a rank made beside their own forward pass.",
    "failed_loads": "Loads that fell short on a rank. What they lacked was recomputed.",
    "saved_blocks": "Blocks that the ranks added to ucmd, in each group of layers.",
    "unsaved_blocks": "Blocks that a rank could not save, as ucmd was absent, full or too slow.",
    "blended_tokens": "Tokens of passages that a rank blended.",
    "reused_passage_tokens": "Those of them that it loaded from ucmd.",
    "short_handoffs": "Requests that did not get all the blocks that a prefill engine promised.",
}


class Stats(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> Self:
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return {f"ucmd {name.replace('_', ' ')}": count for name, count in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {
            name: create_metric_per_engine(
                self._counter_cls(
                    name=f"vllm:ucmd_{name}", documentation=text, labelnames=self._labelnames
                ),
                self.per_engine_labelvalues,
            )
            for name, text in _COUNTERS.items()
        }

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name][engine_idx].inc(count)
