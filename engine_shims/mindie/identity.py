"""Derives the namespace from the model's files, since MindIE's keys have only its name."""

import os
from concurrent.futures import wait
from importlib import metadata

import psutil

from ucmd import BlockLayout, Namespace
from ucmd.engine_shims.common.effects import Effect, Effects, Setting
from ucmd.engine_shims.common.fingerprint import FingerprintError, fingerprint_in_background
from ucmd.engine_shims.common.identity import START_UP_WAIT_SECONDS, known_names
from ucmd.engine_shims.common.parts import Parts
from ucmd.engine_shims.mindie.settings import Settings
from ucmd.engine_shims.mindie.table import SharedTable
from ucmd.ipc.faults import log
from ucmd.ipc.text import printable

_VARIABLES = ("MINDIE_", "MIES_", "ATB_", "ASDOPS_", "INF_NAN_", "LONG_SEQ_")
_EFFECTS = Effects(
    {
        Effect.NONE: {
            "model.": "cpuMemSize npuMemSize async_scheduler_wait_time kv_*_timeout",
            "$": "*_LOG_* *_HOME *_HOME_PATH *_INSTALL_PATH *_IP *_PORT *PROFILING* *MONITOR*",
        },
        Effect.COVERED: {"model.": "modelName modelWeightPath"},
        Effect.CHANGES: {"model.": "backendType dp maxSeqLen modelInstanceType tp worldSize"},
    }
)


class Identity:
    """Every process of a server takes the layout and the settings from one worker's note."""

    def __init__(self, settings: Settings, table: SharedTable) -> None:
        self._settings, self._table = settings, table
        started_at = psutil.Process().create_time()
        self._weights = fingerprint_in_background(settings.weights, unchanged_since=started_at)
        self._namespaces: dict[int, Namespace] = {}
        if wait([self._weights], START_UP_WAIT_SECONDS).not_done:
            log.warning("ucmd is hashing the weights, once for this host; requests miss until then")
        self._weights.add_done_callback(lambda _: self._warn_if_unknown())

    def describe_worker(self, layout: BlockLayout) -> None:
        given = {f"model.{name}": value for name, value in self._settings.of_model.items()}
        given |= {
            f"${name}": os.environ[name] for name in os.environ if name.startswith(_VARIABLES)
        }
        parts = Parts()
        parts.add(
            "engine",
            " ".join(
                ["MindIE", *(each.version for each in metadata.distributions(name="mindie_llm"))]
            ),
        )
        parts.add_settings(_EFFECTS, (Setting(*each, None) for each in given.items()), False)
        self._table.write_note({"layout": layout, "facts": parts.facts})

    def namespace(self, ranks: int, patient: bool = False) -> Namespace | None:
        """None if the weights cannot be identified, or unless `patient`, until they have been."""
        if ranks not in self._namespaces:
            try:
                weights = self._weights.result(None if patient else 0)
            except (TimeoutError, FingerprintError):
                return None
            if (note := self._table.note()) is None:
                return None
            settings, layout = self._settings, BlockLayout(*note["layout"][:2])
            self._namespaces[ranks] = Namespace(
                f"{settings.model_type}@{weights}",
                settings.block_tokens,
                {shard_name(rank, ranks): [layout] for rank in range(ranks)},
                facts=note["facts"],
                names=known_names([settings.model_name], str(settings.weights)),
                labels=note["facts"],
            )
        return self._namespaces[ranks]

    def _warn_if_unknown(self) -> None:
        if error := self._weights.exception():
            log.warning("ucmd caches nothing: %s", printable(str(error)))


def shard_name(rank: int, ranks: int) -> str:
    return f"rank {rank + 1}/{ranks}"
