"""The memory that a prefix is loaded into, and that then is the model's cache."""

import itertools
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch

_ALIGNMENT = 64
_LARGEST_HEAP_BLOCK = 31 << 20  # glibc maps blocks of 32 MiB and more afresh, whatever came before.


class Workspace:
    """Faulting in fresh host memory can take longer than the whole first token, so it keeps some.

    The spare memory is lent to one request at a time, until the last of its tensors is gone.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spare = np.empty(0, np.uint8)
        self._loan: weakref.ref[np.ndarray] | None = None

    def reserve(self, nbytes: int) -> None:
        self._spare = np.empty(nbytes, np.uint8)
        self._spare.fill(0)
        _grow_heap(min(nbytes, _LARGEST_HEAP_BLOCK))

    def allocate(self, like: Sequence[torch.Tensor], tokens: int) -> list[torch.Tensor]:
        """Uninitialised tensors like these, for `tokens` tokens."""
        shapes = [(1, tensor.shape[1], tokens, tensor.shape[3]) for tensor in like]
        if like[0].is_cuda:
            return [tensor.new_empty(shape) for tensor, shape in zip(like, shapes, strict=True)]
        sizes = [tensor[:, :, 0].nbytes * tokens for tensor in like]
        starts = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        memory = self._host_memory(starts.pop() + _ALIGNMENT)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :]
        return [
            torch.from_numpy(memory[start : start + size]).view(tensor.dtype).view(shape)
            for tensor, shape, start, size in zip(like, shapes, starts, sizes, strict=True)
        ]

    def _host_memory(self, nbytes: int) -> np.ndarray:
        with self._lock:
            if nbytes > len(self._spare) or (self._loan and self._loan() is not None):
                return np.empty(nbytes, np.uint8)  # numpy asks for huge pages; torch does not.
            # Slices of an array made from a buffer keep that array alive, not only the memory.
            loan = np.frombuffer(self._spare.data, np.uint8)
            self._loan = weakref.ref(loan)
            return loan


def _grow_heap(block_bytes: int) -> None:
    """Faults in heap for attention's temporaries, which each layer would otherwise fault anew.

    glibc keeps free heap only up to twice the largest block that has been freed.
    """
    np.empty(block_bytes, np.uint8)
    blocks = [np.empty(block_bytes * 7 // 8, np.uint8) for _ in range(2)]
    for block in blocks:
        block.fill(0)
