"""Serves the same traffic through ucmd with DRAM alone, and with a slow drive and a silent store.

It takes the options of `benchmarks.serving`, and needs `tests` on PYTHONPATH for the drive.
"""

import contextlib
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.report import print_table
from benchmarks.serving.__main__ import Benchmark, parse
from benchmarks.serving.contenders import Cache, ucmd
from benchmarks.serving.measure import Run, added_share
from benchmarks.serving.model import describe, save_small_llama
from support.drives import Drive

DRIVE_BYTES_PER_SECOND = 20_000_000


@contextlib.contextmanager
def _with_slow_tiers(memory_bytes: int, drive: Drive) -> Iterator[Cache]:
    # The kernel completes each connection to this port, and nothing ever reads from one.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        ssd = f"{drive}:{(4 * memory_bytes >> 20) + 1}M"
        with ucmd(memory_bytes, "--ssd", ssd, "--store", store) as cache:
            drive.limit(DRIVE_BYTES_PER_SECOND)
            try:
                yield cache
            finally:
                drive.heal()


def _row(traffic: str, slow: Sequence[Run], plain: Sequence[Run]) -> list[str]:
    ours, theirs = ([run.seconds for run in runs] for runs in (slow, plain))
    speed = sum(theirs) / sum(ours)
    result = f"{speed:.1%}"
    if len(slow) > 1:
        _, low, high = added_share(theirs, ours)
        result += f" (95% interval {1 + low:.1%} to {1 + high:.1%})"
    stored = sum(run.stored_bytes for run in slow) / sum(ours) / 1e6
    return [traffic, f"{stored:.1f}", result]


def main() -> None:
    options = parse()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-")))
        name = options.model or save_small_llama(folder / "model")
        benchmark = Benchmark(options, describe(name, options.dtype))
        drive = stack.enter_context(contextlib.closing(Drive(folder / "drive")))
        caches = _with_slow_tiers(benchmark.memory_bytes, drive), ucmd(benchmark.memory_bytes)
        slow, plain = (
            stack.enter_context(benchmark.pair(stack.enter_context(cache))) for cache in caches
        )
        benchmark.warm_up(slow, plain)
        # They take turns: side by side, the cores that one left idle would speed the other up.
        talks = [[benchmark.measure(pair, benchmark.plan)] for pair in (slow, plain)]
        rounds: dict[object, list[Run]] = {slow: [], plain: []}
        for number in range(options.rounds):
            plan = benchmark.never_repeating()
            for pair in (slow, plain) if number % 2 else (plain, slow):
                rounds[pair].append(benchmark.measure(pair, plan))
        print_table(
            ["Traffic", "Stored, MB/s", "Speed, against DRAM alone"],
            [_row("Conversations", *talks), _row("Never repeats", *rounds.values())],
        )
        print(f"The drive took {drive.counts()['written_bytes'] / 1e6:,.0f} MB.")


if __name__ == "__main__":
    main()
