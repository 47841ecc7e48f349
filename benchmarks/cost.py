"""Measures what the daemon costs in time, CPU and memory."""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.processes import cpu_seconds, daemon_process
from benchmarks.prompts import dram_stats, fresh_keys
from benchmarks.report import print_table, wants_quick_run
from ucmd import Client
from ucmd.ctl.bench.workload import seconds_for
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.client.kv_cache import KVCache
from ucmd.ipc.text import format_size

_IDLE_CLIENTS = 8
_SMALL_PAGE_BYTES = 4 << 10
_PROMPT_KEYS = 250
_LOOKUPS_PER_ROUND = 100
# The second is the worst case from 1 MB up: one byte into a page of 16 KiB.
_BLOCK_BYTES = (1_000_000, 62 * (16 << 10) + 1, 2 << 20, 5_898_240, 10_000_019)

Row = tuple[str, ...]


class Scale(NamedTuple):
    starts: int
    idle_seconds: float
    entries: int
    arena_bytes: int


_FULL = Scale(starts=5, idle_seconds=10, entries=1_000_000, arena_bytes=1 << 30)
_QUICK = Scale(starts=1, idle_seconds=1, entries=20_000, arena_bytes=256 << 20)


def start_seconds() -> float:
    """From launch to the first answer, with an arena so small that allocating it is no cost."""
    start = time.perf_counter()
    with private_daemon("--dram", "2M"):
        return time.perf_counter() - start


def start_rows(scale: Scale) -> Iterator[Row]:
    seconds = statistics.median(start_seconds() for _ in range(scale.starts))
    yield "Start, apart from the arena", f"{seconds:.2f} s"


def small_blocks(client: Client) -> KVCache:
    return client.register("cost", [np.zeros((1, 64), np.uint8)])


def store_prompt(kv: KVCache, count: int) -> Sequence[bytes]:
    keys = fresh_keys(count)
    if (stored := kv.store(keys, [0] * count).wait()) != count:
        raise AssertionError(f"the daemon took {stored} of {count} blocks")
    return keys


def idle_rows(scale: Scale) -> Iterator[Row]:
    with private_daemon("--dram", "16M") as socket, contextlib.ExitStack() as stack:
        for _ in range(_IDLE_CLIENTS):
            kv = small_blocks(stack.enter_context(Client(socket, required=True)))
            kv.lookup(store_prompt(kv, 16))
        daemon = daemon_process(socket)
        before = cpu_seconds(daemon)
        time.sleep(scale.idle_seconds)
        share = (cpu_seconds(daemon) - before) / scale.idle_seconds
    yield f"Idle, {_IDLE_CLIENTS} clients", f"{share:.3%} of a core"


def bytes_beside_arena(daemon: psutil.Process) -> int:
    """All that is resident but the arena, and the entry table's backing, touched or not."""
    mapped = sum(
        region.rss
        for region in daemon.memory_maps()
        if "ucmd-arena" not in region.path and "ucmd-table" not in region.path
    )
    descriptors = Path(f"/proc/{daemon.pid}/fd").iterdir()
    table = next(each for each in descriptors if "ucmd-table" in str(each.resolve()))
    return mapped + 512 * table.stat().st_blocks


class FullIndex:
    """A daemon whose every page holds an entry."""

    def __init__(self, stack: contextlib.ExitStack, entries: int) -> None:
        flags = "--dram", str(entries * _SMALL_PAGE_BYTES), "--page-size", str(_SMALL_PAGE_BYTES)
        socket = stack.enter_context(private_daemon(*flags))
        daemon = daemon_process(socket)
        self.empty_bytes = bytes_beside_arena(daemon)
        self._kv = small_blocks(stack.enter_context(Client(socket, required=True)))
        count = entries // _PROMPT_KEYS
        # Three times over, so that the policy remembers evicted keys and the records are scattered.
        prompts = [store_prompt(self._kv, _PROMPT_KEYS) for _ in range(3 * count)]
        if (blocks := dram_stats(socket)["blocks"]) != entries:
            raise AssertionError(f"the daemon has {blocks} entries, not {entries}")
        self.full_bytes = bytes_beside_arena(daemon)
        whole = [keys for keys in prompts if self._peek(keys) == _PROMPT_KEYS]
        self._prompts = itertools.cycle(random.Random(0).sample(whole, len(whole)))

    def _peek(self, keys: Sequence[bytes]) -> int:
        match = self._kv.match(keys)
        self._kv.release(match.hold)
        return match.longest

    def lookup_seconds(self) -> list[float]:
        """No prompt comes again before every other has."""
        return [
            seconds_for(partial(self._kv.lookup, keys), _PROMPT_KEYS)
            for keys in itertools.islice(self._prompts, _LOOKUPS_PER_ROUND)
        ]


def index_rows(scale: Scale) -> Iterator[Row]:
    few, many = scale.entries // 10, scale.entries
    with contextlib.ExitStack() as stack:
        small, large = FullIndex(stack, few), FullIndex(stack, many)
        # In turns, so that a change in the machine's speed affects both alike.
        rounds = [(small.lookup_seconds(), large.lookup_seconds()) for _ in range(40)]
    for entries, used in (
        (0, large.empty_bytes),
        (few, small.full_bytes),
        (many, large.full_bytes),
    ):
        yield f"Memory beside the arena, {entries:,} entries", f"{used / 1e6:.0f} MB"
    each = (large.full_bytes - small.full_bytes) / (many - few)
    yield "Memory for each further entry", f"{each:.0f} bytes"
    fast, slow = (1e6 * float(np.median(side)) for side in zip(*rounds, strict=True))
    yield (
        f"Lookup of {_PROMPT_KEYS} keys among {many:,} entries, against {few:,}",
        f"{slow:.1f} µs / {fast:.1f} µs = {slow / fast:.2f}",
    )


def payload_rows(scale: Scale) -> Iterator[Row]:
    for block_bytes in _BLOCK_BYTES:
        with (
            private_daemon("--dram", str(scale.arena_bytes)) as socket,
            Client(socket, required=True) as client,
        ):
            kv = client.register("cost", [np.ones((1, block_bytes), np.uint8)])
            for _ in range(2 * scale.arena_bytes // block_bytes // 4):
                store_prompt(kv, 4)
            dram = dram_stats(socket)
        share = dram["blocks"] * block_bytes / scale.arena_bytes
        work = f"Payload of a full {format_size(scale.arena_bytes)}, {block_bytes:,}-byte blocks"
        yield work, f"{share:.1%}"


def main() -> None:
    scale = _QUICK if wants_quick_run(__doc__) else _FULL
    parts = start_rows, idle_rows, index_rows, payload_rows
    print_table(("Cost", "ucmd"), (row for part in parts for row in part(scale)))


if __name__ == "__main__":
    main()
