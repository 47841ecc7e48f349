"""Exact attention with few layers' KV in the engine's memory. The others are in the daemon."""

from collections.abc import Callable

import torch
from torch import Tensor

from ucmd.engine_shims.common.attention import TILE_TOKENS
from ucmd.engine_shims.common.layer_kv import LayerKV
from ucmd.engine_shims.transformers.beyond.offloaded_kv import Fetch, OffloadedKV
from ucmd.engine_shims.transformers.beyond.technique import Request, Run

STREAMING_BUFFERS = 2  # One layer is computed while the next arrives.

# Is shown a layer's whole KV and its latest queries, scaled, before the buffer is used again.
Observer = Callable[[int, LayerKV, Tensor], None]


class Streaming(Run):
    """The first `kept` layers have a buffer each, and the rest take turns in two more.

    All the tokens pass through a layer before any enters the next, so a prefill writes each layer
    once and reads none back. They pass a tile at a time, which keeps the activations small.
    """

    def __init__(self, request: Request, offloaded: OffloadedKV, room: int, kept: int = 0) -> None:
        self._request, self._offloaded, self._kept = request, offloaded, kept
        self._layers = request.decoder.layers
        buffers = min(kept + STREAMING_BUFFERS, len(self._layers))
        self._buffers = [request.sample.zeros(room) for _ in range(buffers)]
        self._tails: dict[int, LayerKV] = {}  # Each streamed layer's unfinished block.
        self._fetches: dict[int, Fetch] = {}
        self._length = 0

    def feed(self, ids: Tensor, observe: Observer | None = None, queries_wanted: int = 1) -> Tensor:
        request, size = self._request, self._request.block
        absent = self._layers[self._kept :] if self._length else self._layers
        if not self._length:
            limit = max(len(ids) - queries_wanted, 0) // size  # Only computing gives queries.
            self._length = request.loaded_tokens = self._offloaded.find(limit) * size
            ids = ids[self._length :]
        start, end = self._length, self._length + len(ids)
        for buffer in self._buffers:
            buffer.reserve(request.whole_blocks(end))
        hidden = request.decoder.embed(ids)
        for layer in self._layers:
            for coming in (layer, layer + 1):
                if coming in absent and coming not in self._fetches and start >= size:
                    blocks = range(start // size)
                    fetch = self._offloaded.fetch(coming, blocks, self._buffer(coming), blocks)
                    self._fetches[coming] = fetch
            if layer in self._fetches:
                self._fetches.pop(layer).finish()
            kv = self._buffer(layer)
            if layer in self._tails:
                kv[start - start % size : start] = self._tails[layer]
            queries = self._compute(layer, hidden, start, kv)
            self._offloaded.put(layer, range(start // size, end // size), kv, start // size)
            if observe:
                observe(layer, kv[:end], queries)
            elif layer >= self._kept:
                self._tails[layer] = kv.zeros(end % size)
                self._tails[layer][:] = kv[end - end % size : end]
        self._length = end
        return hidden[-1:].clone()

    def close(self) -> None:
        while self._fetches:
            self._fetches.popitem()[1].transfer.wait()

    def _buffer(self, layer: int) -> LayerKV:
        return self._buffers[min(layer, self._kept + (layer - self._kept) % STREAMING_BUFFERS)]

    def _compute(self, layer: int, hidden: Tensor, start: int, kv: LayerKV) -> Tensor:
        """Updates `hidden` in place, and returns the last tile's queries, scaled."""
        latest = [hidden]

        def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            latest[0] = queries * scale
            return kv.attend_at(positions)(queries, keys, values, scale)

        # Tiles are counted from the end, so that the last is a whole one.
        for end in reversed(range(len(hidden), 0, -TILE_TOKENS)):
            rows = slice(max(end - TILE_TOKENS, 0), end)
            positions = torch.arange(start + rows.start, start + end)
            hidden[rows] = self._request.decoder.run(layer, hidden[rows], positions, attend)
            self._offloaded.renew()
        return latest[0]
