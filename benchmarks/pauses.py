"""Measures the ring thread's longest pause, in its CPU time, as the cache grows and is purged.

The full run needs 20 GB of memory. Each line is the longest so far, since the daemon's start.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.cost import daemon_process, small_blocks, store_prompt
from benchmarks.report import print_table, wants_quick_run
from ucmd import Client
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.wire import control

_PAGE_BYTES = 4 << 10
_PROMPT_KEYS = 1000
_NAMESPACES = 4000
_HOLD_SECONDS = 5
_PATIENCE_SECONDS = 600


def ring_seconds(socket: Path) -> float:
    tasks = Path(f"/proc/{daemon_process(socket).pid}/task").iterdir()
    ring = next(task for task in tasks if (task / "comm").read_text() == "ucmd-rings\n")
    return int((ring / "schedstat").read_text().split()[0]) / 1e9


def work(socket: Path, client: Client, entries: int) -> Iterator[str]:
    """Yields the name of each part once it is done."""
    kv = small_blocks(client)
    for _ in range(entries // _PROMPT_KEYS):
        kv.lookup(store_prompt(kv, _PROMPT_KEYS))
    yield f"Growing to {entries:,} entries"
    time.sleep(_HOLD_SECONDS + 1)  # No block can be evicted while its lookup holds it.
    yield "Ending their lookups' holds"
    for _ in range(entries // _PROMPT_KEYS // 4):
        store_prompt(kv, _PROMPT_KEYS)
    yield "Evicting a quarter of them"
    with Client(socket, required=True, timeout=_PATIENCE_SECONDS) as other:
        tensors, facts = [np.zeros((1, 64), np.uint8)], {"config": "x" * 8000}
        caches = [other.register(f"run@{n}", tensors, facts=facts) for n in range(_NAMESPACES)]
        for each in caches:
            store_prompt(each, 1)
    while control.ask(socket, "stats")["unlisted_namespaces"]["count"] > _NAMESPACES // 4:
        time.sleep(0.1)
    yield f"Ending {_NAMESPACES:,} namespaces"
    control.ask(socket, "purge", _PATIENCE_SECONDS)
    store_prompt(kv, _PROMPT_KEYS)
    yield "Purging everything"


def rows(entries: int) -> Iterator[tuple[str, ...]]:
    flags = "--dram", str(entries * _PAGE_BYTES), "--page-size", str(_PAGE_BYTES)
    with (
        private_daemon(*flags, "--no-decline-stores", f"--hold-seconds={_HOLD_SECONDS}") as socket,
        Client(socket, required=True, timeout=_PATIENCE_SECONDS) as client,
    ):
        before = ring_seconds(socket)
        for name in work(socket, client, entries):
            longest = control.ask(socket, "stats")["daemon"]["longest_pause_seconds"]
            used = ring_seconds(socket) - before
            before += used
            yield name, f"{1e3 * longest:.1f} ms", f"{used:.2f} s"


def main() -> None:
    entries = 50_000 if wants_quick_run(__doc__) else 4_000_000
    print_table(("Work", "Longest pause so far", "Ring thread's CPU time"), rows(entries))


if __name__ == "__main__":
    main()
