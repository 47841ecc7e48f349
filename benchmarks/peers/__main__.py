"""Measures ucmd, Redis and Mooncake Store in one run, and compares them with the speed targets."""

import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.peers import mooncake_peer, redis_peer
from benchmarks.peers.isolation import restart_with_only_loopback
from benchmarks.report import print_table, verdict, wants_quick_run
from ucmd.ctl.bench import host
from ucmd.ctl.bench.workload import Workload
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.text import format_size

_LOOKUP_CASES = (  # Whether it is paced, whether the cores are busy, and the target.
    ("back to back", False, False, 10),
    ("one per ms", True, False, 3),
    ("one per ms, every core busy", True, True, 3),
)
_BUSY_LOOP = "import time\nwhile time.process_time() < 120: sum(range(100_000))"
_COPY_TARGETS = {2 << 20: 1.5, 64 << 10: 4}
_FIRST_PASS_TARGET = 0.7

Row = tuple[str, ...]


def row(work: str, ours: str, theirs: str, ratio: float, target: float) -> Row:
    return work, ours, theirs, f"{ratio:.2f}", f"{target:g}", verdict(ratio >= target)


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]))
            stack.callback(loop.kill)
        yield


def lookup_rows(socket: Path) -> Iterator[Row]:
    with redis_peer.redis_client() as client:
        for case, count in itertools.product(_LOOKUP_CASES, host.LOOKUP_KEYS):
            pace, paced, busy, target = case
            with busy_cores() if busy else contextlib.nullcontext():
                ours = host.lookup_microseconds(socket, count, paced)
                theirs = redis_peer.lookup_microseconds(client, count, paced)
            work = f"Lookup of {count:,} keys, {pace}"
            yield row(work, f"{ours:,.1f} µs", f"Redis {theirs:,.1f} µs", theirs / ours, target)


def copy_rows(socket: Path, total_bytes: int) -> Iterator[Row]:
    first_passes = []
    for block_bytes, target in _COPY_TARGETS.items():
        workload = Workload(block_bytes, total_bytes)
        speeds = host.copy_speeds(host.HostEngine, socket, workload)
        peer_speeds = mooncake_peer.best_speeds(workload)
        for verb, ours, theirs in zip(("store", "load"), speeds, peer_speeds, strict=True):
            work = f"{verb}, {format_size(block_bytes)} paged blocks"
            steady = f"{ours.steady:.1f} GB/s"
            peer = f"Mooncake {theirs:.1f} GB/s"
            yield row(work[0].upper() + work[1:], steady, peer, ours.steady / theirs, target)
            figures = f"{ours.first:.1f} GB/s", f"steady {steady}"
            ratio = ours.first / ours.steady
            first_passes.append(row(f"First {work}", *figures, ratio, _FIRST_PASS_TARGET))
    yield from first_passes


def main() -> None:
    total_bytes = 32 << 20 if wants_quick_run(__doc__) else 1 << 30
    restart_with_only_loopback()
    print(f"{redis_peer.describe()}; {mooncake_peer.describe()}.")
    print(f"{len(os.sched_getaffinity(0))} cores; {format_size(total_bytes)} per pass.\n")
    with private_daemon("--dram", str(2 * total_bytes)) as socket:
        print_table(
            ("Work", "ucmd", "Against", "Ratio", "Target", "Met"),
            itertools.chain(lookup_rows(socket), copy_rows(socket, total_bytes)),
        )


if __name__ == "__main__":
    main()
