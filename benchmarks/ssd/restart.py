"""Times a warm restart, a clean stop, and a start from a large SSD index."""

import os
import signal
import time
from collections.abc import Iterator, Sequence

import numpy as np
import psutil

from benchmarks.prompts import fresh_keys
from benchmarks.report import print_table, wants_quick_run
from benchmarks.ssd.host import daemon_with, flush, wait_for
from ucmd import Client
from ucmd.ipc.text import format_size
from ucmd.ipc.wire import control

_PROMPT_KEYS = 250

Row = tuple[str, ...]


def _row(work: str, since: float) -> Row:
    return work, f"{time.perf_counter() - since:.2f} s"


def restart_rows(blocks: int, block_bytes: int, from_ssd: bool) -> Iterator[Row]:
    size = blocks * block_bytes
    dram, ssd = (size // 8, 2 * size) if from_ssd else (size, 0)
    with (
        daemon_with(dram, ssd, "--page-size", str(min(block_bytes, 16 << 10))) as daemon,
        Client(daemon.socket, required=True) as client,
    ):
        kv = client.register("restart", [np.ones((1, block_bytes), np.uint8)])
        prompts = [fresh_keys(_PROMPT_KEYS) for _ in range(blocks // _PROMPT_KEYS)]
        for keys in prompts:
            kv.store(keys, [0] * _PROMPT_KEYS, durable=True).wait()
        flush(daemon.socket)
        daemon.kill()
        if from_ssd:
            daemon.discard_arena()

        def hits(keys: Sequence[bytes]) -> bool:
            match = kv.match(keys)
            kv.release(match.hold)
            return match.longest == _PROMPT_KEYS

        started = time.perf_counter()
        daemon.start()
        wait_for(lambda: hits(prompts[0]) and hits(prompts[-1]))
        what = f"{blocks:,} blocks of {format_size(block_bytes)}"
        row = _row(f"{what} hit again, in {'SSD' if ssd else 'DRAM'}", started)
        if not all(map(hits, prompts)):
            raise AssertionError("some blocks did not come back")
        yield row
        if not from_ssd:
            used, started = psutil.disk_usage("/dev/shm").used, time.perf_counter()
            os.kill(control.ask(daemon.socket, "ping")["pid"], signal.SIGTERM)
            wait_for(lambda: psutil.disk_usage("/dev/shm").used <= used - size)
            yield _row(f"Their {format_size(size)} are free after SIGTERM", started)


if __name__ == "__main__":
    share = 50 if wants_quick_run(__doc__) else 1
    cases = (12_500, 256 << 10, False), (1_000_000, 4 << 10, False), (1_000_000, 4 << 10, True)
    print_table(
        ("Restart", "ucmd"),
        (row for blocks, *rest in cases for row in restart_rows(blocks // share, *rest)),
    )
