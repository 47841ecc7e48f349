"""Compares page sizes by payload share, and by speed in fresh and fragmented arenas."""

import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.prompts import dram_stats, fresh_keys
from benchmarks.report import print_table, wants_quick_run
from ucmd import Client
from ucmd.ctl.bench import host
from ucmd.ctl.bench.workload import Words, Workload, seconds_for
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.client.transfer import Transfer
from ucmd.ipc.text import format_size

_PAGE_BYTES = (4 << 10, 16 << 10, 64 << 10)
_MIXED_BLOCK_BYTES = (36_864, 196_608, 368_640, 1_000_000)
_PASSES = 5


def store_mixed_blocks(client: Client, arena_bytes: int) -> None:
    """Fills the arena twice over from several models, a block at a time."""
    caches = [client.register("mixed", [np.ones((1, n), np.uint8)]) for n in _MIXED_BLOCK_BYTES]
    for _ in range(2 * arena_bytes // sum(_MIXED_BLOCK_BYTES)):
        for kv in caches:
            kv.store(fresh_keys(1), [0]).wait()


def fragment(client: Client, arena_bytes: int, page_bytes: int) -> None:
    """The worst case: single pages, used in random order, so eviction frees no neighbours."""
    kv = client.register("crumbs", [np.ones((1, 64), np.uint8)])
    prompts = [fresh_keys(1) for _ in range(arena_bytes // page_bytes)]
    for transfer in [kv.store(keys, [0]) for keys in prompts]:
        transfer.wait()
    random.Random(0).shuffle(prompts)
    for transfer in [kv.load(keys, [0]) for keys in prompts]:
        transfer.wait()


def speeds(client: Client, workload: Workload, memory: Words) -> str:
    pool = memory.reshape(workload.shape())
    kv = client.register("bench", list(pool))
    passes = []
    for number in range(_PASSES):
        keys = fresh_keys(workload.blocks)
        store_ids, load_ids = workload.store_ids(number), workload.load_ids(number)
        workload.fill(pool, number, store_ids)
        calls = partial(kv.store, keys, store_ids), partial(kv.load, keys, load_ids)
        passes.append([seconds_until_done(call, len(keys)) for call in calls])
        workload.check(pool, number, load_ids)
    medians = map(statistics.median, zip(*passes, strict=True))
    return " / ".join(f"{workload.total_bytes / 1e9 / seconds:.1f}" for seconds in medians)


def seconds_until_done(start: Callable[[], Transfer], blocks: int) -> float:
    return seconds_for(lambda: start().wait(), blocks)


def measure(page_bytes: int, total_bytes: int) -> Iterator[tuple[str, str]]:
    arena_bytes = 2 * total_bytes
    workloads = [Workload(block_bytes, total_bytes) for block_bytes in host.BLOCK_BYTES]
    memory = workloads[0].host_pool()
    for state in ("fresh", "after mixed sizes", "after single pages"):
        with (
            private_daemon("--dram", str(arena_bytes), "--page-size", str(page_bytes)) as socket,
            Client(socket, required=True) as client,
        ):
            if state == "after mixed sizes":
                store_mixed_blocks(client, arena_bytes)
                dram = dram_stats(socket)
                yield "Payload, mixed sizes", f"{dram['payload_bytes'] / dram['used_bytes']:.1%}"
            elif state == "after single pages":
                fragment(client, arena_bytes, page_bytes)
            for workload in workloads:
                work = f"Store / load of {format_size(workload.block_bytes)}, {state}, GB/s"
                yield work, speeds(client, workload, memory)


def main() -> None:
    total_bytes = 32 << 20 if wants_quick_run(__doc__) else 256 << 20
    columns = [dict(measure(page_bytes, total_bytes)) for page_bytes in _PAGE_BYTES]
    print_table(
        ("Page size", *map(format_size, _PAGE_BYTES)),
        ((work, *(column[work] for column in columns)) for work in columns[0]),
    )


if __name__ == "__main__":
    main()
