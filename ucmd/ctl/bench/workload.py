"""The paged blocks that every benchmark moves, and the processes that move them."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucmd.ipc.client.keys import block_hashes

PIECES = 64  # K and V of 32 layers.
_ALIGNMENT = 64  # As torch allocates.

Words = NDArray[np.int64]


@dataclass(frozen=True)
class Workload:
    block_bytes: int
    total_bytes: int

    @property
    def blocks(self) -> int:
        return self.total_bytes // self.block_bytes

    @property
    def piece_bytes(self) -> int:
        return self.block_bytes // PIECES

    def keys(self, number: int) -> Sequence[bytes]:
        """Each pass has keys of its own, so no store is skipped as a repeat."""
        return block_hashes(np.arange(self.blocks), 1, salt=f"{self.block_bytes}/{number}")

    def shuffled_ids(self, seed: int) -> list[int]:
        return [int(each) for each in np.random.default_rng(seed).permutation(self.blocks)]

    def store_ids(self, number: int) -> list[int]:
        return self.shuffled_ids(2 * number)

    def load_ids(self, number: int) -> list[int]:
        return self.shuffled_ids(2 * number + 1)

    def shape(self) -> tuple[int, int, int]:
        """Of a pool: for each piece, one tensor of [block, word]."""
        return PIECES, self.blocks, self.piece_bytes // 8

    def host_pool(self) -> Words:
        raw = np.empty(self.total_bytes + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + self.total_bytes].view(np.int64).reshape(self.shape())

    def pattern(self, number: int, piece: int) -> Words:
        """One piece of every block of a pass, in key order. No word occurs twice."""
        first = (number * PIECES + piece) * self.total_bytes
        words = np.arange(first, first + self.total_bytes // PIECES // 8, dtype=np.int64)
        return (words * 0x2545F4914F6CDD1D).reshape(self.shape()[1:])

    def fill(self, pool: Words, number: int, ids: list[int]) -> None:
        for piece in range(PIECES):
            pool[piece][ids] = self.pattern(number, piece)

    def check(self, pool: Words, number: int, ids: list[int]) -> None:
        for piece in range(PIECES):
            if not np.array_equal(pool[piece][ids], self.pattern(number, piece)):
                raise AssertionError("a load returned the wrong bytes")


class Worker:
    """An object in a process of its own, whose methods are called by name."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_make_subject, make, arguments).result()

    def call(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call_subject, method, arguments).result()

    def close(self) -> None:
        self._process.shutdown()


_subjects: dict[int, Any] = {}


def _make_subject(make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    _subjects[os.getpid()] = make(*arguments)


def _call_subject(method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_subjects[os.getpid()], method)(*arguments)


def seconds_for(work: Callable[[], object], expected: object) -> float:
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    if result != expected:
        raise AssertionError(f"the measured call returned {result!r}, not {expected!r}")
    return elapsed
