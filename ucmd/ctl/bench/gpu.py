"""Copies between a GPU and the cache, beside the best that the link can do."""

import contextlib
import functools
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from ucmd import Client
from ucmd.ctl.bench.host import BLOCK_BYTES
from ucmd.ctl.bench.workload import PIECES, Worker, Workload, seconds_for
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.text import format_size
from ucmd.ipc.wire import control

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
    both: float  # In each direction, while a store and a load run at once.
    pinned_both: float


class Interference(NamedTuple):
    slowdown: float  # Of the matrix product, as a fraction.
    speed: float  # Of the transfers meanwhile, in GB/s.


def await_registration(client: Client) -> None:
    """Until the arena has been registered, copies take the slower bounce buffer."""
    access = client._runtime.gpu_access if client._runtime else None
    if not (access and access.registration):
        raise RuntimeError("the CUDA copier is not in use, so there is nothing to measure")
    if not access.registration.over.wait(_SET_UP_SECONDS):
        raise RuntimeError(f"registering the arena took over {_SET_UP_SECONDS} s")


class GpuEngine:
    """One side of a copy benchmark. Filling and checking the pool are not timed."""

    def __init__(self, socket: Path, workload: Workload, device: str) -> None:
        torch.cuda.set_device(torch.device(device).index or 0)
        self._workload = workload
        self._pool = torch.zeros(workload.shape(), dtype=torch.int64, device=device)
        self._other_pool = torch.zeros(workload.shape(), dtype=torch.int64, device=device)
        self._idle = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._client = Client(socket, required=True)
        self._kv = self._client.register("bench", list(self._pool))
        self._other_kv = self._client.register("bench", list(self._other_pool))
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

    def store_and_load(self, stored: int, loaded: int) -> float:
        """Stores one pass from a pool while it loads an earlier one into the other."""
        work = self._workload
        store = work.keys(stored), work.store_ids(stored)
        load = work.keys(loaded), work.load_ids(loaded)
        self._pool[:, store[1]] = self._pattern(stored)
        self._other_pool.zero_()
        torch.cuda.synchronize()

        def both() -> list[int]:
            return [each.wait() for each in (self._kv.store(*store), self._other_kv.load(*load))]

        seconds = seconds_for(both, [work.blocks] * 2)
        if not torch.equal(self._other_pool[:, load[1]], self._pattern(loaded)):
            raise AssertionError("a load returned the wrong bytes")
        return seconds

    def pinned_copy(self, storing: bool, loading: bool) -> float:
        """One contiguous cudaMemcpyAsync of a whole pool, in either direction or in both."""
        target, source = self._pinned

        def copy() -> None:
            if storing:
                target.copy_(self._pool, non_blocking=True)
            if loading:
                with torch.cuda.stream(self._idle):
                    self._other_pool.copy_(source, non_blocking=True)
                self._idle.synchronize()

        return _device_seconds(copy)

    def interference(
        self, number: int, storing: bool, timings: int = _PRODUCT_TIMINGS
    ) -> Interference:
        """Times matrix products alone and beside unbroken transfers, in turn.

        It loads the pass `number`, or stores the passes after it.
        """
        work = self._workload
        ids, numbers = work.load_ids(number), itertools.count(number + storing, storing)
        start = self._kv.store if storing else self._kv.load
        matrix = self._pool.new_empty((_MATRIX_SIDE, _MATRIX_SIDE), dtype=torch.bfloat16).normal_()
        product = torch.empty_like(matrix)
        transfer_seconds: list[float] = []

        def multiply() -> None:
            for _ in range(_PRODUCTS):
                torch.mm(matrix, matrix, out=product)

        def transfer(keys: Sequence[bytes]) -> float:
            return seconds_for(lambda: start(keys, ids, stream=self._idle).wait(), len(keys))

        def transfer_until(stop: threading.Event) -> None:
            while not (stop.is_set() and transfer_seconds):
                seconds = transfer(work.keys(next(numbers)))
                if not (stop.is_set() and transfer_seconds):
                    transfer_seconds.append(seconds)

        _device_seconds(multiply)
        ratios = []
        for _ in range(timings):
            alone = _device_seconds(multiply)
            stop = threading.Event()
            with ThreadPoolExecutor(1) as thread:
                transfers = thread.submit(transfer_until, stop)
                try:
                    ratios.append(_device_seconds(multiply) / alone)
                finally:
                    stop.set()
                transfers.result()
        return Interference(statistics.median(ratios) - 1, speed(work, transfer_seconds))

    def close(self) -> None:
        self._client.close()
        if self._client.faults:
            raise RuntimeError(f"some transfers fell short: {self._client.faults}")

    @functools.cached_property
    def _pinned(self) -> list[torch.Tensor]:
        shape = self._pool.shape
        return [torch.zeros(shape, dtype=torch.int64, pin_memory=True) for _ in range(2)]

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


def daemon_flags(total_bytes: int) -> tuple[str, ...]:
    """Every store is taken, and the pass that is being loaded is never the one to be evicted."""
    return "--dram", str(3 * total_bytes), "--policy", "lru"


def measure(
    socket: Path, workload: Workload, device: str, beside_product: bool
) -> tuple[LinkSpeeds, list[Interference]]:
    """One process stores, and another loads what it stored. The list is for a load and a store."""
    with (
        contextlib.closing(Worker(GpuEngine, socket, workload, device)) as writer,
        contextlib.closing(Worker(GpuEngine, socket, workload, device)) as reader,
    ):
        passes = [
            (
                writer.call("store", number),
                writer.call("pinned_copy", True, False),
                reader.call("load", number),
                reader.call("pinned_copy", False, True),
                reader.call("store_and_load", number + 1, number),
                reader.call("pinned_copy", True, True),
            )
            for number in range(0, 2 * PASSES, 2)
        ]
        directions = (False, True) if beside_product else ()
        beside = [reader.call("interference", 2 * PASSES - 1, storing) for storing in directions]
    speeds = (speed(workload, list(each)) for each in zip(*passes, strict=True))
    return LinkSpeeds(*speeds), beside


def figures(total_bytes: int, device: str) -> Iterator[tuple[str, float, str, str]]:
    """The rows of the table: the work, a value, its unit and a remark."""
    ordinal = torch.device(device).index or 0
    if ordinal >= torch.cuda.device_count():
        raise ValueError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    pool = f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}:{3 * total_bytes}"
    for block_bytes in BLOCK_BYTES:
        workload = Workload(block_bytes, total_bytes)
        blocks = f"{format_size(block_bytes)} paged blocks"
        with private_daemon(*daemon_flags(total_bytes)) as socket:
            link, beside = measure(socket, workload, device, beside_product=True)
        for work, ours, pinned in (
            ("Store", link.store, link.pinned_store),
            ("Load", link.load, link.pinned_load),
            ("Each of both at once", link.both, link.pinned_both),
        ):
            remark = f"{ours / pinned:.0%} of a pinned copy at {pinned:.1f} GB/s"
            yield f"{work}, {blocks}", ours, "GB/s", remark
        for verb, (slowdown, meanwhile) in zip(("load", "store"), beside, strict=True):
            remark = f"the {verb} runs at {meanwhile:.1f} GB/s"
            yield f"Matrix product beside a {verb}, {blocks}", 100 * slowdown, "% slower", remark

        with private_daemon(*daemon_flags(total_bytes), "--hbm", pool) as socket:
            _await_pool(socket)
            pooled, _ = measure(socket, workload, device, beside_product=False)
        remark = f"{pooled.store / pooled.pinned_store:.0%} of a pinned copy"
        yield f"Store to HBM and DRAM, {blocks}", pooled.store, "GB/s", remark
        remark = f"{pooled.load / link.load:.1f} times a DRAM hit"
        yield f"Load from HBM, {blocks}", pooled.load, "GB/s", remark


def _await_pool(socket: Path) -> None:
    deadline = time.monotonic() + _SET_UP_SECONDS
    while (pool := control.ask(socket, "stats")["hbm"][0])["state"] != "serving":
        if pool["error"] or time.monotonic() > deadline:
            raise OSError(f"the HBM pool did not start: {pool['error'] or 'it timed out'}")
        time.sleep(0.05)
