"""Says which part of the whole model each shard has, so that other splits can read its blocks.

csrc/ipc/family.h describes what the daemon is told.
"""

import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ucmd.ipc.copy.strided import Strided, inspect

_MAX_HEADS = 1 << 31


class Slice(NamedTuple):
    """A shard's part of one of the whole model's tensors, such as some heads of a layer's keys.

    `name` is the same in every shard and every split that has a part of that tensor. `view` is one
    of the shard's tensors, a narrowing of one, or any view into one whose blocks are contiguous.
    It has the whole
    tensor's indices from `start` on along `dim`, or with no `dim`, all of it.
    """

    name: str
    view: Any
    dim: int | None = None
    start: int = 0


class PackedSlice(NamedTuple):
    """A slice, as it lies in the shard's packed block."""

    name: str
    head: str  # Describes what one index along `dim` has.
    offset: int
    rows: int
    unit: int
    row_stride: int
    start: int
    stop: int


def pack_slices(parts: Sequence[Strided], slices: Sequence[Slice]) -> tuple[PackedSlice, ...]:
    offsets = [0]
    for part in parts:
        offsets.append(offsets[-1] + part.block_bytes)
    whole = {_geometry(part): number for number, part in enumerate(parts)}
    packed, unsliced = [], set(range(len(parts)))
    for position, each in enumerate(slices):
        if not isinstance(each, Slice) or not isinstance(each.name, str):
            raise TypeError(f"slice {position} must be a ucmd.Slice with a str for its name")
        view = inspect(each.view, position)
        known = whole.get(_geometry(view))
        for number in range(len(parts)) if known is None else [known]:
            if place := _place_in(parts[number], view):
                break
        else:
            raise ValueError(
                f"the slice {each.name!r} is neither one of the tensors nor within one"
            )
        packed.append(_pack(each, view, place[1], offsets[number] + place[0]))
        unsliced.discard(number)
    if unsliced:
        raise ValueError(f"tensor {min(unsliced)} has no slice, so other splits could not fill it")
    return tuple(packed)


def describe_group(group: int, shards: Sequence[Sequence[PackedSlice]]) -> tuple[object, list[int]]:
    """What every split of the model has in common, and numbers that say where this one has it."""
    heads: dict[str, str] = {}
    ranges: dict[str, set[tuple[int, int]]] = {}
    for each in (each for shard in shards for each in shard):
        if heads.setdefault(each.name, each.head) != each.head:
            raise ValueError(
                f"the slices of {each.name!r} differ in more than their split dimension: "
                f"{heads[each.name]} against {each.head}"
            )
        ranges.setdefault(each.name, set()).add((each.start, each.stop))
    names = sorted(heads, key=_alike_together)
    tensors = {name: number for number, name in enumerate(names)}
    numbers = [
        number
        for shard, slices in enumerate(shards)
        for run in _runs(slices, tensors)
        for number in (group, shard, *run)
    ]
    return [(name, heads[name], _union(ranges[name])) for name in names], numbers


def _geometry(view: Strided) -> object:
    strides = [view.strides[dim] for dim in view.memory_order]
    return view.address, view.shape, view.item_bytes, view.strides[0], tuple(strides)


def _place_in(part: Strided, view: Strided) -> tuple[int, Sequence[int]] | None:
    """The view's offset and strides in the tensor's packed block, if it lies there."""
    offset = view.address - part.address
    if offset < 0 or (view.shape[0] > 1 and view.strides[0] != part.strides[0]):
        return None
    if not part.split()[0]:
        reach = sum((view.shape[dim] - 1) * view.strides[dim] for dim in view.memory_order)
        return (
            (offset, view.strides) if offset + reach + view.item_bytes <= part.block_bytes else None
        )
    if (len(view.shape), view.item_bytes) != (len(part.shape), part.item_bytes):
        return None
    if any(
        view.strides[dim] != part.strides[dim] or part.shape[dim] == 1 for dim in view.memory_order
    ):
        return None
    strides, stride, packed_offset = [0] * len(part.shape), part.block_bytes, 0
    for dim in part.memory_order:
        strides[dim] = stride = stride // part.shape[dim]
        index, offset = divmod(offset, part.strides[dim])
        if index + view.shape[dim] > part.shape[dim]:
            return None
        packed_offset += index * stride
    return None if offset else (packed_offset, strides)


def _pack(each: Slice, view: Strided, strides: Sequence[int], offset: int) -> PackedSlice:
    name, _, dim, start = each
    if dim is not None and not 1 <= operator.index(dim) < len(view.shape):
        raise ValueError(f"the slice {name!r} has no dimension {dim} within a block")
    if not 0 <= operator.index(start) < (1 if dim is None else _MAX_HEADS):
        raise ValueError(f"the slice {name!r} cannot start at {start}")
    count = 1 if dim is None else view.shape[dim]
    outer, unit = list(view.memory_order), view.item_bytes
    while outer and outer[-1] != dim and strides[outer[-1]] == unit:
        unit *= view.shape[outer.pop()]
    is_regular = count == 1 or (outer.pop() == dim and strides[dim or 0] == unit)
    row_stride, rows = strides[outer[-1]] if outer else count * unit, 1
    for each_dim in reversed(outer):
        is_regular &= strides[each_dim] == rows * row_stride
        rows *= view.shape[each_dim]
    if not is_regular or rows * count * unit != math.prod(view.shape[1:]) * view.item_bytes:
        raise ValueError(f"the slice {name!r} is not evenly spaced rows of consecutive bytes")
    sizes = ["*" if d == dim else str(view.shape[d]) for d in range(1, len(view.shape))]
    order = [d for d in view.memory_order if d != dim]
    head = f"{view.dtype}[{','.join(sizes)}] in order {order}"
    return PackedSlice(name, head, offset, rows, unit, row_stride, int(start), int(start) + count)


def _alike_together(name: str) -> tuple[list[str], list[tuple[int, str]]]:
    """So that the same tensor of consecutive layers makes one run."""
    words = re.split(r"([0-9]+)", name)
    return words[::2], [(len(digits), digits) for digits in words[1::2]]


def _runs(slices: Sequence[PackedSlice], tensors: dict[str, int]) -> Iterator[list[int]]:
    run: list[int] = []
    for each in sorted(slices, key=lambda each: tensors[each.name]):
        tensor, shape = tensors[each.name], list(each[3:])
        if run:
            first, count, offset, stride = run[:4]
            stride = stride if count > 1 else each.offset - offset
            follows = (tensor, each.offset) == (first + count, offset + count * stride)
            if follows and stride > 0 and run[4:] == shape:
                run[1], run[3] = count + 1, stride
                continue
            yield run
        run = [tensor, 1, each.offset, 0, *shape]
    if run:
        yield run


def _union(ranges: set[tuple[int, int]]) -> list[list[int]]:
    merged: list[list[int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged
