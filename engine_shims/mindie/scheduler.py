"""The scheduler's pool. MindIE calls it from C++, where an exception would end the server."""

import functools
from collections.abc import Sequence

from ucmd import Client, KVCache
from ucmd.engine_shims.mindie.holds import Holds
from ucmd.engine_shims.mindie.identity import Identity
from ucmd.engine_shims.mindie.keys import Key, block_key, parse_key
from ucmd.engine_shims.mindie.settings import read_settings
from ucmd.engine_shims.mindie.table import SharedTable
from ucmd.ipc.faults import log


@functools.cache
def _shared(server: str) -> tuple[SharedTable, Holds]:
    """Each data-parallel rank has a pool, and must not take another's read for its own."""
    table = SharedTable(server)
    return table, Holds(table)


class SchedulerPool:
    def __init__(self, config_path: str) -> None:
        self._settings = read_settings(config_path)
        self._table, self._holds = _shared(self._settings.server)
        self._identity = Identity(self._settings, self._table)
        self._client = Client(
            self._settings.options.socket, identity={"engine": "MindIE", "role": "scheduler"}
        )
        self._caches: dict[int, KVCache] = {}
        self._warned = False

    def exists(self, key: str) -> bool:
        """Older releases ask for each rank's key in turn, so each holds the block for one read."""
        return self.batch_exist([key])[0]

    def batch_exist(self, keys: Sequence[str]) -> list[bool]:
        """Takes one prompt's blocks in order, each with a key for every rank."""
        try:
            parsed = [parse_key(key, self._settings.model_name) for key in keys]
            hits = self._look_up(parsed) if parsed else set()
        except (TypeError, ValueError) as error:
            if not self._warned:
                self._warned = True
                log.warning("ucmd gives MindIE only misses: %s", error)
            return [False] * len(keys)
        return [key.block in hits for key in parsed]

    def _look_up(self, keys: Sequence[Key]) -> set[int]:
        blocks, ranks = list(dict.fromkeys(key.block for key in keys)), keys[0].ranks
        self._table.link(blocks)
        if ranks not in self._caches:
            if (namespace := self._identity.namespace(ranks)) is None:
                return set()
            self._caches[ranks] = self._client.open(namespace)
        kv = self._caches[ranks]
        match = kv.match(list(map(block_key, blocks)))
        if hits := blocks[: match.longest]:
            self._holds.add(kv, match.hold, hits, len({key.rank for key in keys}))
        return set(hits)
