"""Reads where a numpy array or a torch tensor keeps its blocks."""

import itertools
import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass
class Strided:
    """A numpy array or a torch tensor, with the block as dimension 0."""

    tensor: Any  # Our own view, which keeps the memory alive.
    device: str
    address: int
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    writable: bool

    @cached_property
    def memory_order(self) -> list[int]:
        """The dimensions of a block that have several elements, outermost in memory first."""
        dimensions = [dim for dim in range(1, len(self.shape)) if self.shape[dim] > 1]
        return sorted(dimensions, key=lambda dim: -self.strides[dim])

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.item_bytes

    def describe(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape[1:]))}]"
        if self.memory_order != sorted(self.memory_order):
            text += f" in order {','.join(map(str, self.memory_order))}"
        return text

    def split(self) -> tuple[list[int], int]:
        """The dimensions that scatter a block, and the length of each of its runs."""
        outer, run_bytes = list(self.memory_order), self.item_bytes
        while outer and self.strides[outer[-1]] == run_bytes:
            run_bytes *= self.shape[outer.pop()]
        return outer, run_bytes

    def runs(self) -> list[tuple[int, int, int]]:
        """(address in block 0, stride between blocks, length) for each run."""
        outer, run_bytes = self.split()
        steps = [range(0, self.shape[d] * self.strides[d], self.strides[d]) for d in outer]
        return [
            (self.address + sum(offsets), self.strides[0], run_bytes)
            for offsets in itertools.product(*steps)
        ]

    def defect(self) -> str | None:
        if not self.shape:
            return "it has no dimensions, and dimension 0 must be the block"
        if 0 in self.shape:
            return f"its shape {self.shape} is empty"
        if any(self.strides[dim] < 0 for dim in self.memory_order):
            return f"its strides {self.strides} are negative within a block"
        reach = self.item_bytes
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return f"its strides {self.strides} make elements overlap, as broadcasting does"
            reach += stride * (size - 1)
        return None


def inspect(tensor: Any, position: int) -> Strided:
    # A library that has not been imported cannot have made the tensor.
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and isinstance(tensor, numpy.ndarray):
        found = _from_numpy(tensor)
    elif torch and isinstance(tensor, torch.Tensor):
        found = _from_torch(tensor)
    else:
        raise TypeError(
            f"tensor {position} is a {type(tensor).__name__}, not a numpy array or a torch tensor"
        )
    if isinstance(found, str) or found.defect():
        reason = found if isinstance(found, str) else found.defect()
        raise ValueError(f"unsupported layout in tensor {position}: {reason}")
    return found


def _from_numpy(array: Any) -> Strided | str:
    if array.dtype.hasobject or array.itemsize == 0:
        return f"its dtype {array.dtype} is not plain data"
    return Strided(
        tensor=array.view(),
        device="cpu",
        address=array.__array_interface__["data"][0],
        dtype=str(array.dtype),
        item_bytes=array.itemsize,
        shape=array.shape,
        strides=array.strides,
        writable=array.flags.writeable,
    )


def _from_torch(tensor: Any) -> Strided | str:
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_quantized:
        return "it is sparse, nested or quantized, not a plain strided tensor"
    if tensor.is_conj() or tensor.is_neg():
        return "it is a lazily conjugated or negated view"
    if tensor.device.type == "meta":
        return "it is on the device meta, which has no memory"
    if tensor.numel() and not tensor.data_ptr():
        return f"it is a {type(tensor).__name__} with no memory of its own"
    return Strided(
        tensor=tensor.detach(),
        device=str(tensor.device),
        address=tensor.data_ptr(),
        dtype=str(tensor.dtype).removeprefix("torch."),
        item_bytes=tensor.element_size(),
        shape=tuple(tensor.shape),
        strides=tuple(stride * tensor.element_size() for stride in tensor.stride()),
        writable=True,
    )
