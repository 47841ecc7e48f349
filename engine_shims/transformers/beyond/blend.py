"""CacheBlend: reuses chunks in any order, and recomputes the tokens that their context changes."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ucmd.engine_shims.transformers.beyond.layer_kv import LayerKV
from ucmd.engine_shims.transformers.beyond.technique import Request, Run, Technique

_CONTENTS = "chunks computed on their own"
_FILLER = -1  # No token has this id, so a chunk's last block is told from any whole one.
_SPARE_TOKENS = 256


@dataclass(frozen=True)
class Blend(Technique):
    """The prompt begins with chunks of these lengths, in tokens. What follows is always computed.

    The share `recompute` of their tokens is computed again: those whose keys, at `check_layer`,
    are furthest from the cached ones.
    """

    chunks: Sequence[int]
    recompute: float = 0.15
    check_layer: int = 1

    rotates_keys = True

    def __post_init__(self) -> None:
        try:
            chunks = tuple(map(operator.index, self.chunks))
        except TypeError:
            raise TypeError("chunks must be a list of the chunks' lengths, in tokens") from None
        object.__setattr__(self, "chunks", chunks)
        if not chunks or min(chunks) < 1:
            raise ValueError(f"chunks must be lengths of at least 1 token, not {list(chunks)}")
        if not 0 <= self.recompute <= 1:
            raise ValueError(f"recompute must be from 0 to 1, not {self.recompute}")
        if operator.index(self.check_layer) < 1:
            raise ValueError(
                f"check_layer must be at least 1, not {self.check_layer}: "
                "the first layer's keys do not depend on their context"
            )

    def start(self, request: Request) -> Run:
        if sum(self.chunks) > request.prompt_tokens:
            raise ValueError(
                f"the chunks have {sum(self.chunks)} tokens, "
                f"but the prompt has only {request.prompt_tokens}"
            )
        if self.check_layer not in request.decoder.layers:
            raise ValueError(
                f"check_layer is {self.check_layer}, "
                f"but the model has only {len(request.decoder.layers)} layers"
            )
        return _Blending(self, request)


class _Blending(Run):
    def __init__(self, settings: Blend, request: Request) -> None:
        self._settings, self._request, self._decoder = settings, request, request.decoder
        room = request.prompt_tokens + request.block  # A chunk's last block may overhang.
        self._layers = [request.sample.zeros(room) for _ in self._decoder.layers]
        self._length = 0

    def feed(self, ids: Tensor) -> Tensor:
        start, self._length = self._length, self._length + len(ids)
        if not start:
            return self._blend(ids)
        for kv in self._layers:
            kv.reserve(self._length, _SPARE_TOKENS)
        positions = torch.arange(start, self._length)
        return self._compute(self._decoder.embed(ids), positions, self._layers)[-1:]

    def _blend(self, ids: Tensor) -> Tensor:
        chunks, check = self._settings.chunks, self._settings.check_layer
        end = 0
        for length in chunks:
            self._place(ids[end : end + length], end)
            end += length
        suffix = min(end, len(ids) - 1)  # Only computing the last token gives its logits.
        start = min(chunks[0], suffix)  # The first chunk has the context that it was cached in.
        count = min(math.ceil(self._settings.recompute * end), suffix - start)
        if not count:
            positions = torch.arange(suffix, len(ids))
            return self._compute(self._decoder.embed(ids[suffix:]), positions, self._layers)[-1:]

        positions = torch.arange(start, len(ids))
        hidden = self._compute(self._decoder.embed(ids[start:]), positions, self._layers[:check])
        fresh, kv = LayerKV(*self._decoder.project(check, hidden, positions)), self._layers[check]
        deviation = (fresh.keys - kv.keys[:, start : len(ids)]).float().square().sum((0, 2))
        deviation[suffix - start :] = torch.inf
        kv[start : len(ids)] = fresh
        rows = deviation.topk(count + len(ids) - suffix).indices.sort().values
        return self._compute(hidden[rows], positions[rows.cpu()], self._layers[check:], check)[-1:]

    def _place(self, ids: Tensor, start: int) -> None:
        """Puts a chunk's KV, as computed on its own, at `start`. Stores what it had to compute."""
        request, length = self._request, len(ids)
        padded = request.whole_blocks(length)
        layers = [kv[start : start + padded] for kv in self._layers]
        keys = request.keys(
            torch.nn.functional.pad(ids.long(), (0, padded - length), value=_FILLER)
        )
        cache = request.bind(layers, _CONTENTS)
        blocks = cache.load(keys, range(len(keys))).wait()
        loaded = min(blocks * request.block, length)
        request.loaded_tokens += loaded
        if loaded < length:
            self._compute(self._decoder.embed(ids[loaded:]), torch.arange(loaded, length), layers)
            if request.model_unchanged():
                store = cache.store(keys[blocks:], range(blocks, len(keys)), task=request.task)
                request.stored_tokens += min(store.wait() * request.block, length - loaded)
        if start:
            rotate = self._decoder.rotation(torch.tensor([start]))
            for kv in layers:
                kv.keys[:, :length] = rotate(kv.keys[:, :length])

    def _compute(
        self, hidden: Tensor, positions: Tensor, layers: Sequence[LayerKV], first: int = 0
    ) -> Tensor:
        for layer, kv in enumerate(layers, first):
            hidden = self._decoder.run(layer, hidden, positions, kv.attend_at(positions))
        return hidden
