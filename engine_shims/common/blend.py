"""CacheBlend: reuses passages in any order, and recomputes the tokens that their context changes.

A shim calls a `Blending`'s methods in the order in which they stand. Those that compute are
generators, which yield the number of tokens after each pass, so that an engine can do other work.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ucmd import KVCache, Transfer, block_hashes
from ucmd.engine_shims.common.layer_kv import Attend, LayerKV
from ucmd.engine_shims.common.rotation import Rotation

CONTENTS = "chunks computed on their own"  # A fact of their namespace, which no exact one has.
RECOMPUTE = 0.15
CHECK_LAYER = 1
_FILLER = -1  # No token has this id, so a passage's last block is told from any whole one.


class Model(Protocol):
    """Ids and positions are on the CPU."""

    def kv_after(self, ids: Tensor, positions: Tensor, attends: Sequence[Attend]) -> LayerKV:
        """Runs a layer with each of `attends`, and returns the next one's keys and values."""

    def rotation(self, positions: Tensor) -> Rotation:
        """What moves keys on by these numbers of positions."""


class Passage(NamedTuple):
    ids: Tensor
    start: int  # In the prompt.
    keys: Sequence[bytes]
    blocks: range  # In the layers, until it is moved to `start`.


class Blending:
    """Builds the KV of a prompt's leading passages, which have these `lengths`, in `layers`.

    `sample` is like each layer's KV. No pass computes more than `pass_tokens`.
    """

    def __init__(
        self,
        model: Model,
        sample: LayerKV,
        layer_count: int,
        ids: Tensor,
        lengths: Sequence[int],
        block_tokens: int,
        salt: str | bytes | None,
        pass_tokens: int = sys.maxsize,
    ) -> None:
        self._model, self._ids = model, ids
        self._block, self._pass_tokens = block_tokens, pass_tokens
        self.passages: list[Passage] = []
        first = 0
        for length, end in zip(lengths, accumulate(lengths), strict=True):
            own = ids[end - length : end]
            padded = torch.nn.functional.pad(own.long(), (0, -length % block_tokens), value=_FILLER)
            keys = block_hashes(padded, block_tokens, salt)
            self.passages.append(Passage(own, end - length, keys, range(first, first + len(keys))))
            first += len(keys)
        room = max(first * block_tokens, len(ids))
        self.layers = [sample.zeros(room) for _ in range(layer_count)]

    def load(self, cache: KVCache) -> list[Transfer]:
        """`cache` is bound to the `blocks` of each of the layers."""
        return [cache.load(passage.keys, passage.blocks) for passage in self.passages]

    def tokens_in(self, blocks: Sequence[int]) -> int:
        """In so many leading blocks of each passage."""
        pairs = zip(self.passages, blocks, strict=True)
        return sum(min(count * self._block, len(passage.ids)) for passage, count in pairs)

    def compute_missing(self, loaded: Sequence[int]) -> Iterator[int]:
        """Computes each passage on its own, after its `loaded` blocks."""
        for passage, count in zip(self.passages, loaded, strict=True):
            own = slice(passage.blocks.start * self._block, passage.blocks.stop * self._block)
            positions = torch.arange(len(passage.ids))[count * self._block :]
            yield from self._compute(passage.ids, positions, [kv[own] for kv in self.layers])

    def store(
        self, cache: KVCache, loaded: Sequence[int], task: str | None, salt: str | None = None
    ) -> list[Transfer]:
        """The transfers must have ended before `blend`, which moves their blocks.

        `salt` is the user's own, if the keys were made with another.
        """
        pairs = zip(self.passages, loaded, strict=True)
        return [
            cache.store(each.keys[n:], each.blocks[n:], task=task, salt=salt) for each, n in pairs
        ]

    def blend(
        self,
        end: int,
        recompute: float,
        check_layer: int = CHECK_LAYER,
        over_ranks: Callable[[Tensor], Tensor] = lambda values: values,
    ) -> Iterator[int]:
        """Leaves the KV of the prompt's first `end` tokens at their positions in the layers.

        `over_ranks` adds up a figure for each token, if other ranks have some of the heads.
        """
        self._move_to_positions()
        start = min(len(self.passages[0].ids), end)  # It has the context that it was cached in.
        total = sum(len(passage.ids) for passage in self.passages)
        count = min(math.ceil(recompute * total), end - start)
        if not count:
            return
        positions = torch.arange(start, end)
        checked = self.layers[check_layer].keys[:, start:end]
        cached = checked.clone()
        yield from self._compute(self._ids, positions, self.layers[: check_layer + 1])
        deviation = over_ranks((checked - cached).float().square().sum((0, 2)).cpu())
        chosen = deviation.topk(count).indices.sort().values
        yield from self._compute(self._ids, positions[chosen], self.layers)

    def _move_to_positions(self) -> None:
        """Closes the gaps that end each passage's last block."""
        for passage in self.passages[1:]:
            first, length = passage.blocks.start * self._block, len(passage.ids)
            rotate = self._model.rotation(torch.tensor([passage.start]))
            for kv in self.layers:
                own = kv[first : first + length]
                moved = LayerKV(rotate(own.keys), own.values.clone())
                kv[passage.start : passage.start + length] = moved

    def _compute(self, ids: Tensor, positions: Tensor, layers: Sequence[LayerKV]) -> Iterator[int]:
        for first in range(0, len(positions), self._pass_tokens):
            rows = positions[first : first + self._pass_tokens]
            attends = [kv.attend_at(rows) for kv in layers[:-1]]
            layers[-1][rows] = self._model.kv_after(ids[rows], rows, attends)
            yield len(rows)
