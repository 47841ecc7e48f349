"""Measures copies to and from the SSD beside fio, and lookups while the SSD is saturated."""

import contextlib
import json
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.flushing_engine import FlushingEngine
from benchmarks.prompts import fresh_keys
from benchmarks.report import print_table, wants_quick_run
from benchmarks.ssd.host import daemon_with, flush, wait_for
from ucmd import Client
from ucmd.ctl.bench.workload import Worker, Workload, seconds_for
from ucmd.ipc.text import format_size
from ucmd.ipc.wire import control

_BLOCK_BYTES = 2 << 20, 64 << 10
_MIXED_BYTES = 36 << 10, 192 << 10, 360 << 10, 2 << 20
_FILLINGS = 10
_FIO_WAYS = ("libaio", 1, 32), ("libaio", 2, 8), ("psync", 8, 1)  # Engine, jobs and depth.
_DRAM_SHARE = 4  # Of the bytes in one pass.
_LOOKUP_KEYS = 256
_SETTLE_SECONDS = 1.0

Row = tuple[str, ...]


def fio_speed(file: Path, workload: Workload, direction: str) -> float:
    """The best of several ways to go through the file in order, once each is warm. In GB/s."""
    speeds, milliseconds = [], max(workload.total_bytes >> 20, 100)
    for engine, jobs, depth in _FIO_WAYS:
        share = workload.total_bytes // jobs
        options = (
            f"--name=peer --direct=1 --end_fsync=1 --rw={direction} --bs={workload.block_bytes} "
            f"--ioengine={engine} --numjobs={jobs} --iodepth={depth} --size={share} "
            f"--offset_increment={share} --thread --group_reporting --output-format=json "
            f"--time_based --ramp_time={milliseconds // 2}ms --runtime={milliseconds}ms"
        )
        command = ["fio", f"--filename={file}", *options.split()]
        report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        speeds.append(float(report["jobs"][0][direction]["bw_bytes"]) / 1e9)
    return max(speeds)


class Engine(FlushingEngine):
    def saturate(self, direction: str, seconds: float) -> None:
        """It reads one prefix that DRAM cannot hold, or writes new ones."""
        keys, ids = fresh_keys(self._workload.blocks), self._workload.store_ids(0)
        self._kv.store(keys, ids, durable=True).wait()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if direction == "read":
                self._kv.load(keys, ids).wait()
            else:
                self._kv.store(fresh_keys(len(ids)), ids, durable=True).wait()

    def _settle(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        wait_for(lambda: self._client.connected)


def churn(socket: Path, total_bytes: int) -> None:
    """Stores prompts of mixed block sizes. Heads are used again, and outlive their tails."""
    choose, heads = random.Random(0), []
    with Client(socket, required=True) as client:
        pools = {size: [np.ones((1, size), np.uint8)] for size in _MIXED_BYTES}
        caches = {size: client.register("mixed", pool) for size, pool in pools.items()}
        while total_bytes > 0:
            size, kv = choose.choice(list(caches.items()))
            keys = fresh_keys(choose.randint(1, (4 << 20) // size))
            total_bytes -= size * kv.store(keys, [0] * len(keys), durable=True).wait()
            heads.append((kv, keys[: choose.randint(1, 3)]))
            kv, keys = choose.choice(heads[-2000:])
            kv.release(kv.match(keys).hold)
    flush(socket)


def copy_rows(workload: Workload, passes: int, aged: bool) -> Iterator[Row]:
    total = workload.total_bytes
    with (
        daemon_with(total // _DRAM_SHARE, 2 * total, "--backing", "memfd") as daemon,
        contextlib.closing(Worker(Engine, daemon.socket, workload)) as engine,
    ):
        file, speeds = daemon.socket.with_name("fio"), []
        # A file system is slower at a block's first write, so both sides fill their files first.
        fio_speed(file, workload, "write")
        for number in range(2):
            engine.call("store", passes + number)
        for number in range(passes):
            if aged:  # Again before each pass, or it would take the last one's place in one piece.
                churn(daemon.socket, 2 * total * (1 if number else _FILLINGS))
            write = engine.call("store", number), fio_speed(file, workload, "write")
            daemon.kill()  # A memfd arena dies with it, so every byte must come from the drive.
            daemon.start()
            speeds.append([(engine.call("load", number), fio_speed(file, workload, "read")), write])
    medians = np.median(speeds, axis=0)
    for work, (ours, fio) in zip(("SSD into tensors", "Tensors onto SSD"), medians, strict=True):
        yield (
            f"{work}, {format_size(workload.block_bytes)} blocks{', aged' * aged}",
            f"{ours:.2f} GB/s",
            f"fio {fio:.2f} GB/s",
            f"{ours / fio:.2f}",
        )


def lookup_rows(workload: Workload, seconds: float) -> Iterator[Row]:
    total = workload.total_bytes
    with (
        daemon_with(total // _DRAM_SHARE, 2 * total, "--backing", "memfd") as daemon,
        contextlib.closing(Worker(Engine, daemon.socket, workload)) as engine,
        Client(daemon.socket, required=True) as client,
        ThreadPoolExecutor(1) as background,
    ):
        kv, keys = (
            client.register("lookup", [np.zeros((1, 64), np.uint8)]),
            fresh_keys(_LOOKUP_KEYS),
        )
        kv.store(keys, [0] * len(keys), durable=True).wait()

        def median_microseconds() -> float:
            times, deadline = [], time.monotonic() + seconds
            while time.monotonic() < deadline:
                time.sleep(0.001)
                times.append(seconds_for(lambda: kv.lookup(keys), len(keys)))
            return 1e6 * statistics.median(times)

        def moved_bytes(direction: str) -> int:
            ssd = control.ask(daemon.socket, "stats")["ssd"]
            return int(ssd["read_bytes" if direction == "read" else "written_bytes"])

        for direction in ("read", "write"):
            flush(daemon.socket)
            usual, before = median_microseconds(), moved_bytes(direction)
            load = background.submit(engine.call, "saturate", direction, seconds + 0.5)
            wait_for(lambda: moved_bytes(direction) > before)  # noqa: B023
            before, busy = moved_bytes(direction), median_microseconds()
            speed = (moved_bytes(direction) - before) / seconds / 1e9
            load.result()
            yield (
                f"Lookup in DRAM while the SSD {direction}s {speed:.1f} GB/s",
                f"{busy:.0f} µs",
                f"usual {usual:.0f} µs",
                f"{busy / usual:.2f}",
            )


def rows(quick: bool) -> Iterator[Row]:
    total_bytes, passes, seconds = (64 << 20, 1, 0.3) if quick else (1 << 30, 3, 3)
    for block_bytes in _BLOCK_BYTES[quick:]:
        for aged in (False, True):
            yield from copy_rows(Workload(block_bytes, total_bytes), passes, aged)
    yield from lookup_rows(Workload(2 << 20, total_bytes), seconds)


if __name__ == "__main__":
    headings = "Work", "ucmd", "Against", "Ratio"
    print_table(headings, rows(wants_quick_run(__doc__)))
