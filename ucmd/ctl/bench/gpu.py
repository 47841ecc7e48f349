"""Copies between a GPU and the cache, beside the best that the link can do."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from ucmd import Client
from ucmd.ctl.bench.workload import PIECES, Worker, Workload, seconds_for

PASSES = 7
_MATRIX_SIDE = 8192
_PRODUCTS = 100  # In one timing.
_PRODUCT_TIMINGS = 7
_SET_UP_SECONDS = 120


class LinkSpeeds(NamedTuple):
    """Medians over the passes, in GB/s."""

    store: float
    pinned_store: float
    load: float
    pinned_load: float


class Interference(NamedTuple):
    slowdown: float  # Of the matrix product, as a fraction.
    load_speed: float  # Meanwhile, in GB/s.


def await_registration(client: Client) -> None:
    """Until the arena has been registered, copies take the slower bounce buffer."""
    access = client._runtime.gpu_access if client._runtime else None
    if not (access and access.current and access.tests):
        raise RuntimeError("the CUDA copier is not in use, so there is nothing to measure")
    if not access.current.registration_over.wait(_SET_UP_SECONDS):
        raise RuntimeError(f"registering the arena took over {_SET_UP_SECONDS} s")


class GpuEngine:
    """One side of a copy benchmark. Filling and checking the pool are not timed."""

    def __init__(self, socket: Path, workload: Workload, device: str) -> None:
        torch.cuda.set_device(torch.device(device).index or 0)
        self._workload = workload
        self._pool = torch.zeros(workload.shape(), dtype=torch.int64, device=device)
        self._pinned: torch.Tensor | None = None
        self._client = Client(socket, required=True)
        self._kv = self._client.register("bench", list(self._pool))
        await_registration(self._client)

    def store(self, number: int) -> float:
        keys, ids = self._workload.keys(number), self._workload.store_ids(number)
        self._pool[:, ids] = self._pattern(number)
        torch.cuda.synchronize()
        return seconds_for(lambda: self._kv.store(keys, ids).wait(), len(keys))

    def load(self, number: int) -> float:
        keys, ids = self._workload.keys(number), self._workload.load_ids(number)
        self._pool.zero_()
        torch.cuda.synchronize()
        seconds = seconds_for(lambda: self._kv.load(keys, ids).wait(), len(keys))
        if not torch.equal(self._pool[:, ids], self._pattern(number)):
            raise AssertionError("a load returned the wrong bytes")
        return seconds

    def pinned_copy(self, storing: bool) -> float:
        """One contiguous cudaMemcpyAsync of the whole pool."""
        if self._pinned is None:
            self._pinned = torch.zeros(self._pool.shape, dtype=torch.int64, pin_memory=True)
        to, source = (self._pinned, self._pool) if storing else (self._pool, self._pinned)
        return _device_seconds(lambda: to.copy_(source, non_blocking=True))

    def interference(self, number: int, timings: int = _PRODUCT_TIMINGS) -> Interference:
        """Times matrix products alone and beside unbroken loads, in turn."""
        keys, ids = self._workload.keys(number), self._workload.load_ids(number)
        matrix = self._pool.new_empty((_MATRIX_SIDE, _MATRIX_SIDE), dtype=torch.bfloat16).normal_()
        product, idle = torch.empty_like(matrix), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        load_seconds: list[float] = []

        def multiply() -> None:
            for _ in range(_PRODUCTS):
                torch.mm(matrix, matrix, out=product)

        def load_until(stop: threading.Event) -> None:
            while not stop.is_set():
                loaded = seconds_for(
                    lambda: self._kv.load(keys, ids, stream=idle).wait(), len(keys)
                )
                if not stop.is_set() or not load_seconds:
                    load_seconds.append(loaded)

        _device_seconds(multiply)
        ratios = []
        for _ in range(timings):
            alone = _device_seconds(multiply)
            stop = threading.Event()
            with ThreadPoolExecutor(1) as thread:
                loader = thread.submit(load_until, stop)
                try:
                    ratios.append(_device_seconds(multiply) / alone)
                finally:
                    stop.set()
                loader.result()
        return Interference(statistics.median(ratios) - 1, speed(self._workload, load_seconds))

    def close(self) -> None:
        self._client.close()
        if self._client.faults:
            raise RuntimeError(f"some transfers fell short: {self._client.faults}")

    def _pattern(self, number: int) -> torch.Tensor:
        words = self._pool.numel()
        counting = torch.arange(number * words, (number + 1) * words, device=self._pool.device)
        return counting.mul_(0x2545F4914F6CDD1D).view(PIECES, self._workload.blocks, -1)


def _device_seconds(work: Callable[[], object]) -> float:
    stream = torch.cuda.current_stream()
    stream.synchronize()
    start = time.perf_counter()
    work()
    stream.synchronize()
    return time.perf_counter() - start


def speed(workload: Workload, seconds: list[float]) -> float:
    return workload.total_bytes / 1e9 / statistics.median(seconds)


def link_speeds(socket: Path, workload: Workload, device: str) -> LinkSpeeds:
    """One process stores, and another loads what it stored."""
    with (
        contextlib.closing(Worker(GpuEngine, socket, workload, device)) as writer,
        contextlib.closing(Worker(GpuEngine, socket, workload, device)) as reader,
    ):
        passes = [
            (
                writer.call("store", number),
                writer.call("pinned_copy", True),
                reader.call("load", number),
                reader.call("pinned_copy", False),
            )
            for number in range(PASSES)
        ]
    return LinkSpeeds(*(speed(workload, list(each)) for each in zip(*passes, strict=True)))


def interference(socket: Path, workload: Workload, device: str) -> Interference:
    with contextlib.closing(Worker(GpuEngine, socket, workload, device)) as engine:
        engine.call("store", PASSES)
        result: Interference = engine.call("interference", PASSES)
        return result
