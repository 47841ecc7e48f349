"""Measures ucmd, Redis and Mooncake Store in one run."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

from benchmarks.peers import mooncake_peer, redis_peer
from benchmarks.peers.isolation import restart_with_only_loopback
from benchmarks.processes import cpu_seconds, daemon_process
from benchmarks.report import print_table, wants_quick_run
from ucmd import Client
from ucmd.ctl.bench import host
from ucmd.ctl.bench.workload import Workload
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.text import format_size

_LOOKUP_CASES = (  # Whether it is paced, and whether the cores are busy.
    ("back to back", False, False),
    ("one per ms", True, False),
    ("one per ms, every core busy", True, True),
)
_BUSY_LOOP = "import time\nwhile time.process_time() < 120: sum(range(100_000))"

Row = tuple[str, ...]


def row(work: str, ours: str, theirs: str, ratio: float) -> Row:
    return work, ours, theirs, f"{ratio:.2f}"


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]))
            stack.callback(loop.kill)
        yield


def lookups(measure: Callable[[], float], server: psutil.Process) -> tuple[float, float]:
    """The median lookup, and the CPU time that both sides spend for each, waits included, in µs."""
    before = time.process_time() + cpu_seconds(server)
    median = measure()
    return median, 1e6 * (time.process_time() + cpu_seconds(server) - before) / host.LOOKUP_CALLS


def lookup_rows(socket: Path) -> Iterator[Row]:
    with redis_peer.redis_client() as peer, Client(socket, required=True) as client:
        servers = daemon_process(socket), psutil.Process(peer.info()["process_id"])
        for (pace, paced, busy), count in itertools.product(_LOOKUP_CASES, host.LOOKUP_KEYS):
            calls = host.stored_lookup(client, count), redis_peer.stored_lookup(peer, count)
            with busy_cores() if busy else contextlib.nullcontext():
                (ours, our_cpu), (theirs, their_cpu) = (
                    lookups(partial(host.median_microseconds, call, count, paced), server)
                    for call, server in zip(calls, servers, strict=True)
                )
            times = f"{ours:,.1f} µs", f"{theirs:,.1f} µs", f"{theirs / ours:.1f}"
            yield f"{count:,} keys, {pace}", *times, f"{our_cpu:,.0f} µs", f"{their_cpu:,.0f} µs"


def copy_rows(socket: Path, total_bytes: int) -> Iterator[Row]:
    first_passes = []
    for block_bytes in host.BLOCK_BYTES:
        workload = Workload(block_bytes, total_bytes)
        speeds = host.copy_speeds(host.HostEngine, socket, workload)
        peer_speeds = mooncake_peer.best_speeds(workload)
        for verb, ours, theirs in zip(("store", "load"), speeds, peer_speeds, strict=True):
            work = f"{verb}, {format_size(block_bytes)} paged blocks"
            steady = f"{ours.steady:.1f} GB/s"
            peer = f"Mooncake {theirs:.1f} GB/s"
            yield row(work[0].upper() + work[1:], steady, peer, ours.steady / theirs)
            figures = f"{ours.first:.1f} GB/s", f"steady {steady}"
            ratio = ours.first / ours.steady
            first_passes.append(row(f"First {work}", *figures, ratio))
    yield from first_passes


def main() -> None:
    total_bytes = 32 << 20 if wants_quick_run(__doc__) else 1 << 30
    restart_with_only_loopback()
    print(f"{redis_peer.describe()}; {mooncake_peer.describe()}.")
    print(f"{len(os.sched_getaffinity(0))} cores; {format_size(total_bytes)} per pass.\n")
    with private_daemon("--dram", str(2 * total_bytes)) as socket:
        headings = "Lookup", "ucmd", "Redis", "Ratio", "CPU time, ucmd", "CPU time, Redis"
        print_table(headings, lookup_rows(socket))
        print_table(("Copy", "ucmd", "Against", "Ratio"), copy_rows(socket, total_bytes))


if __name__ == "__main__":
    main()
