"""Sparse attention with offload: a reply attends only to the blocks that a selector chooses."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from ucmd.engine_shims.common.layer_kv import LayerKV
from ucmd.engine_shims.transformers.beyond.offloaded_kv import OffloadedKV
from ucmd.engine_shims.transformers.beyond.recovery import Recovering
from ucmd.engine_shims.transformers.beyond.selectors import SELECTORS, Selector
from ucmd.engine_shims.transformers.beyond.sparse_layer import SparseLayer
from ucmd.engine_shims.transformers.beyond.streaming import Streaming
from ucmd.engine_shims.transformers.beyond.technique import Request, Run, Technique


@dataclass(frozen=True)
class Sparse(Technique):
    """Keeps the share `budget` of each layer's blocks in the engine's memory while decoding.

    `selector` is "esa", "gsa", "kvstar" or a subclass of Selector.
    """

    selector: str | type[Selector] = "esa"
    budget: float = 0.25

    def __post_init__(self) -> None:
        if operator.index(period := self._selector().period) < 1:
            raise ValueError(f"the selector's period must be at least 1 step, not {period}")
        if not 0 < self.budget <= 1:
            raise ValueError(f"budget must be a share above 0 and up to 1, not {self.budget}")

    def start(self, request: Request) -> Run:
        return Recovering(request, lambda offloaded: _Decoding(request, offloaded, self))

    def _selector(self) -> type[Selector]:
        chosen = self.selector
        found = SELECTORS.get(chosen.lower()) if isinstance(chosen, str) else chosen
        if not (isinstance(found, type) and issubclass(found, Selector)):
            raise ValueError(
                f"selector must be one of {', '.join(SELECTORS)} or a subclass of Selector, "
                f"not {chosen!r}"
            )
        return found


class _Decoding(Run):
    def __init__(self, request: Request, offloaded: OffloadedKV, settings: Sparse) -> None:
        self._request, self._offloaded, self._settings = request, offloaded, settings
        self._layers: list[SparseLayer] = []
        self._length = 0

    def feed(self, ids: Tensor) -> Tensor:
        start, self._length = self._length, self._length + len(ids)
        if not start:
            return self._prefill(ids)
        self._offloaded.renew()
        decoder, position = self._request.decoder, torch.tensor([start])
        hidden = decoder.embed(ids)
        for number, layer in enumerate(self._layers):
            hidden = decoder.run(number, hidden, position, layer.attend)
        return hidden

    def close(self) -> None:
        for layer in self._layers:
            layer.close()

    def _prefill(self, ids: Tensor) -> Tensor:
        """It is exact, and never has more than two whole layers in memory."""
        request, budget, selector = self._request, self._settings.budget, self._settings._selector()

        def keep_best(number: int, kv: LayerKV, queries: Tensor) -> None:
            layer = SparseLayer(number, self._offloaded, selector(), budget, request.block)
            layer.begin(kv, queries)
            self._layers.append(layer)

        streaming = Streaming(request, self._offloaded, request.whole_blocks(len(ids)))
        try:
            return streaming.feed(ids, keep_best, selector.period)
        finally:
            streaming.close()
