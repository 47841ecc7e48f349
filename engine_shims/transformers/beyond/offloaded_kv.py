"""Where a request's KV rests while it is out of the engine's memory, layer by layer."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ucmd.engine_shims.common.layer_kv import LayerKV, tokens_of
from ucmd.engine_shims.transformers.beyond.technique import Request
from ucmd.ipc.client.keys import KEY_BYTES
from ucmd.ipc.client.transfer import Transfer
from ucmd.ipc.faults import log

_CONTENTS = "single layers"
_RENEW_SECONDS = 0.5
_SPARE_BLOCKS = 16


class Lost(Exception):
    """The daemon no longer has a block of which it had the only copy."""


class Fetch(NamedTuple):
    transfer: Transfer
    blocks: int

    def finish(self) -> None:
        """Raises Lost unless every block has arrived. The places hold stale bytes then."""
        if self.transfer.wait() < self.blocks:
            raise Lost


class OffloadedKV:
    """Each layer's blocks are put in order. The daemon holds them against eviction.

    The blocks of `ids` are exact, and any request may find them. Later ones get random keys, since
    they may be approximate. From the first block that the daemon declines, a layer's blocks are
    kept in this process's host memory. Without `use_daemon`, all are.
    """

    def __init__(self, request: Request, ids: Tensor, use_daemon: bool) -> None:
        self._request, self._use_daemon = request, use_daemon
        self._keys = list(request.keys(ids))
        self._shared_blocks = len(self._keys)
        namespace = request.bind([request.sample.zeros(request.block)], _CONTENTS).namespace
        self._cache = request.client.open(namespace)
        self._in_daemon = [0] * len(request.decoder.layers)
        self._holds: dict[int, int | None] = {}
        self._spilled: dict[int, LayerKV] = {}
        self._renewed = time.monotonic()
        self._trusted = True  # The model has not changed so far.

    def find(self, limit: int) -> int:
        """How many leading blocks every layer has already. Those count as put."""
        for layer in self._request.decoder.layers:
            limit = self._hold(layer, limit) if self._use_daemon else 0
        self._in_daemon = [limit] * len(self._in_daemon)
        return limit

    @property
    def blocks_in_daemon(self) -> int:
        return min(self._in_daemon)

    def put(self, layer: int, blocks: range, kv: LayerKV, first_place: int) -> None:
        """Takes the layer's next blocks, which lie in a row in `kv`."""
        request, size, stored = self._request, self._request.block, 0
        if not blocks:
            return
        self._keys += (os.urandom(KEY_BYTES) for _ in range(len(self._keys), blocks.stop))
        if blocks.start < self._shared_blocks and self._trusted:
            # Each layer is checked just after it has run.
            self._trusted = request.model_unchanged(request.decoder.weights_of(layer))
        trusted = blocks.start >= self._shared_blocks or self._trusted
        if self._use_daemon and layer not in self._spilled and trusted:
            stored = self._store(layer, blocks, kv, first_place)
        if stored < len(blocks):
            if self._use_daemon and not self._spilled:
                log.warning("ucmd did not take a request's KV, which stays in host memory")
            spilled = self._spilled.setdefault(layer, kv.zeros(0, "cpu"))
            end = (blocks.stop - self._in_daemon[layer]) * size
            spilled.reserve(end, _SPARE_BLOCKS * size)
            rest = kv[(first_place + stored) * size : (first_place + len(blocks)) * size]
            spilled[end - len(rest) : end] = rest

    def fetch(self, layer: int, blocks: Sequence[int], kv: LayerKV, places: Sequence[int]) -> Fetch:
        """Starts copying blocks, in ascending order, to these places of `kv`."""
        size, first_spilled = self._request.block, self._in_daemon[layer]
        remote = [block for block in blocks if block < first_spilled]
        if local := [block - first_spilled for block in blocks[len(remote) :]]:
            rows = tokens_of(places[len(remote) :], size)
            kv[rows] = self._spilled[layer][tokens_of(local, size)]
        cache = self._request.bind([kv], _CONTENTS)
        return Fetch(cache.load(self._keys_of(layer, remote), places[: len(remote)]), len(remote))

    def renew(self) -> None:
        """Call it often: holds expire."""
        if time.monotonic() - self._renewed > _RENEW_SECONDS:
            for layer, hold in self._holds.items():
                if hold and not self._cache.renew(hold):
                    self._hold(layer, self._in_daemon[layer])
            self._renewed = time.monotonic()

    def close(self) -> None:
        while self._holds:
            self._cache.release(self._holds.popitem()[1])
        self._spilled.clear()

    def _store(self, layer: int, blocks: range, kv: LayerKV, first_place: int) -> int:
        request = self._request
        transfer = request.bind([kv], _CONTENTS).store(
            self._keys_of(layer, blocks),
            range(first_place, first_place + len(blocks)),
            parent=self._keys_of(layer, [blocks.start - 1])[0] if blocks.start else None,
            task=request.task,
            salt=request.salt,
            durable=True,  # It is the only copy, and may be larger than DRAM.
        )
        stored = transfer.wait()
        self._in_daemon[layer] += stored
        self._hold(layer, self._in_daemon[layer])
        return stored

    def _hold(self, layer: int, blocks: int) -> int:
        match = self._cache.match(self._keys_of(layer, range(blocks)))
        self._cache.release(self._holds.get(layer))
        self._holds[layer] = match.hold
        return match.longest

    def _keys_of(self, layer: int, blocks: Sequence[int]) -> list[bytes]:
        suffix = layer.to_bytes(4, "little")
        return [self._keys[block] + suffix for block in blocks]
