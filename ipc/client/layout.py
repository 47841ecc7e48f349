"""Works out where each block's bytes are in an engine's tensors.

A stored block is its tensors' parts, one after another, each in its own memory order.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ucmd import _native
from ucmd.ipc.client.slices import PackedSlice, Slice, pack_slices
from ucmd.ipc.copy.strided import inspect
from ucmd.ipc.text import format_size


class BlockLayout(NamedTuple):
    """What one block of one group consists of. It says nothing of the number of blocks."""

    description: str
    nbytes: int
    slices: tuple[PackedSlice, ...] = ()


def block_layout(tensors: Sequence[Any], slices: Sequence[Slice] | None = None) -> BlockLayout:
    """The layout of one block of these tensors, for use in a `Namespace`.

    With `slices`, the namespace shares with those that split the same model in another way. Any
    bytes that no slice covers are padding, which a load from another split leaves undefined.
    """
    group = TensorGroup(tensors)
    if slices is None:
        return group.layout
    return group.layout._replace(slices=pack_slices(group.parts, slices))


class TensorGroup:
    """The tensors that one list of block ids addresses."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        if not isinstance(tensors, list | tuple) or not tensors:
            raise TypeError("tensors must be a non-empty list of numpy arrays or torch tensors")
        self.parts = [inspect(tensor, position) for position, tensor in enumerate(tensors)]
        counts = {part.shape[0] for part in self.parts}
        if len(counts) > 1:
            raise ValueError(
                "unsupported layout: dimension 0 must be the block, "
                f"but the tensors have {min(counts)} to {max(counts)} blocks"
            )
        self.blocks = counts.pop()
        nbytes = sum(part.block_bytes for part in self.parts)
        if nbytes > _native.MAX_BLOCK_BYTES:
            raise ValueError(
                f"unsupported layout: a block of {format_size(nbytes)} is over the limit of "
                f"{format_size(_native.MAX_BLOCK_BYTES)}"
            )
        runs = sum(part.block_bytes // part.split()[1] for part in self.parts)
        if runs > _native.MAX_RUNS:
            raise ValueError(
                f"unsupported layout: the strides scatter a block over {runs} pieces, "
                f"and the limit is {_native.MAX_RUNS}"
            )
        repeats = itertools.groupby(part.describe() for part in self.parts)
        description = ", ".join(f"{len(list(same))} x {text}" for text, same in repeats)
        self.layout = BlockLayout(description, nbytes)

    def native(self) -> _native.Layout:
        return _native.Layout([run for part in self.parts for run in part.runs()], self.blocks)

    def spans(self, layers: Sequence[int] | None) -> Iterator[tuple[int, int, int]]:
        """Each tensor's layer, and where it begins and ends in the packed block."""
        layers = range(len(self.parts)) if layers is None else layers
        if len(layers) != len(self.parts):
            raise ValueError(f"there are {len(self.parts)} tensors, but {len(layers)} layers")
        end = 0
        for layer, part in zip(layers, self.parts, strict=True):
            if not 0 <= operator.index(layer) < _native.MAX_LAYERS:
                raise ValueError(f"a layer is numbered from 0, and cannot be {layer}")
            yield int(layer), end, (end := end + part.block_bytes)
