"""Lookups, and copies of host memory."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ucmd import Client, block_hashes
from ucmd.ctl.bench.workload import Worker, Workload, seconds_for
from ucmd.ipc.client.kv_cache import KVCache

LOOKUP_KEYS = (256, 2048)
BLOCK_BYTES = (2 << 20, 64 << 10)
PASSES = 7
LOOKUP_CALLS = 1000
_SETTLE_SECONDS = 1.0


class Speed(NamedTuple):
    """In GB/s."""

    first: float
    steady: float  # The median of the later passes.

    @classmethod
    def of(cls, workload: Workload, seconds: list[float]) -> "Speed":
        first, *later = (workload.total_bytes / 1e9 / each for each in seconds)
        return cls(first, statistics.median(later))


def median_microseconds(call: Callable[[], object], expected: object, paced: bool) -> float:
    """Of calls made back to back, or one per millisecond."""
    seconds = []
    for _ in range(LOOKUP_CALLS):
        if paced:
            time.sleep(0.001)
        seconds.append(seconds_for(call, expected))
    return 1e6 * statistics.median(seconds)


def lookup_keys(count: int) -> Sequence[bytes]:
    return block_hashes(np.arange(count), 1, salt="lookup")


def stored_lookup(client: Client, count: int) -> Callable[[], int]:
    """Stores so many keys, and returns the call that looks them up."""
    keys = lookup_keys(count)
    kv = client.register("bench-lookup", [np.zeros((1, 64), np.uint8)])
    kv.store(keys, [0] * count).wait()
    return lambda: kv.lookup(keys)


def lookup_microseconds(socket: Path, count: int, paced: bool) -> float:
    with Client(socket, required=True) as client:
        return median_microseconds(stored_lookup(client, count), count, paced)


class HostEngine:
    """One side of a copy benchmark. Filling and checking the pool are not timed."""

    def __init__(self, socket: Path, workload: Workload) -> None:
        self._socket = socket
        self._workload = workload
        self._pool = workload.host_pool()
        self._pool[:] = 0

    @cached_property
    def _kv(self) -> KVCache:
        """Attaches at first use, so that the first pass starts one second after attaching."""
        kv = Client(self._socket, required=True).register("bench", list(self._pool))
        time.sleep(_SETTLE_SECONDS)
        return kv

    def store(self, number: int) -> float:
        keys, ids = self._workload.keys(number), self._workload.store_ids(number)
        self._workload.fill(self._pool, number, ids)
        kv = self._kv
        return seconds_for(lambda: kv.store(keys, ids).wait(), len(keys))

    def load(self, number: int) -> float:
        keys, ids = self._workload.keys(number), self._workload.load_ids(number)
        kv = self._kv
        seconds = seconds_for(lambda: kv.load(keys, ids).wait(), len(keys))
        self._workload.check(self._pool, number, ids)
        return seconds


def copy_speeds(
    make_engine: Callable[..., Any], address: object, workload: Workload
) -> tuple[Speed, Speed]:
    """One process stores, and another loads what it stored. Returns (store, load)."""
    with (
        contextlib.closing(Worker(make_engine, address, workload)) as writer,
        contextlib.closing(Worker(make_engine, address, workload)) as reader,
    ):
        passes = [(writer.call("store", n), reader.call("load", n)) for n in range(PASSES)]
    stores, loads = zip(*passes, strict=True)
    return Speed.of(workload, list(stores)), Speed.of(workload, list(loads))
