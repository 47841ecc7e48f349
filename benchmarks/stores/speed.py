"""Times each shared store through two daemons, beside its own client. Use `make bench-stores`."""

import contextlib
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks.flushing_engine import FlushingEngine
from benchmarks.report import print_table, wants_quick_run
from benchmarks.ssd.host import wait_for
from benchmarks.stores.own_clients import OwnClient, forget_files
from support import stores
from ucmd.ctl.bench.workload import PIECES, Words, Worker, Workload
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.wire import control

_WARM_UP_PASSES = 1


class FlatWorkload(Workload):
    """Its pool is one tensor, so each block is one piece."""

    def shape(self) -> tuple[int, int, int]:
        return 1, self.blocks, self.block_bytes // 8

    def fill(self, pool: Words, number: int, ids: list[int]) -> None:
        self._paged().fill(self._in_pieces(pool), number, ids)

    def check(self, pool: Words, number: int, ids: list[int]) -> None:
        self._paged().check(self._in_pieces(pool), number, ids)

    def _paged(self) -> Workload:
        return Workload(self.block_bytes, self.total_bytes)

    def _in_pieces(self, pool: Words) -> Words:
        return pool.reshape(self.blocks, PIECES, -1).swapaxes(0, 1)


def measure(kind: type, workload: Workload, passes: int) -> list[tuple[float, float]]:
    """For writing and for reading, the speed of ucmd and that of the store's own client."""
    thread_counts = (4, 32) if kind is stores.S3 else (1, 4)
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-"))
        store = kind(directory, 4 * (passes + _WARM_UP_PASSES) * workload.total_bytes)
        stack.callback(store.kill)
        store.start()

        def worker(*arguments: object) -> Worker:
            return stack.enter_context(contextlib.closing(Worker(*arguments, workload)))

        def engine() -> Worker:
            flags = f"--dram={2 * workload.total_bytes}", f"--store={store.url}", "--store-wait=60"
            socket = stack.enter_context(private_daemon(*flags))
            wait_for(lambda: control.ask(socket, "stats")["stores"][0]["state"] == "serving")
            return worker(FlushingEngine, socket)

        writer, reader, own = engine(), engine(), worker(OwnClient, store.url)
        speeds = []
        for number in range(passes + _WARM_UP_PASSES):
            forget_files(store.url)
            write = writer.call("store", number)
            forget_files(store.url)
            read = reader.call("load", number)
            speeds.append([(write, read), *(own.call("speeds", number, n) for n in thread_counts)])
    through_ucmd, *by_threads = np.median(speeds[_WARM_UP_PASSES:], axis=0)
    return list(zip(through_ucmd, np.max(by_threads, axis=0), strict=True))


def rows(total_bytes: int, passes: int) -> Iterator[tuple[str, ...]]:
    kinds = stores.Directory, stores.Valkey, stores.Mooncake, stores.Yuanrong, stores.S3
    layouts = [
        ("2 MiB paged", Workload(2 << 20, total_bytes)),
        ("2 MiB flat", FlatWorkload(2 << 20, total_bytes)),
    ]
    cases = [(kind, *layout) for kind in kinds for layout in layouts]
    cases.append((stores.S3, "64 KiB paged", Workload(64 << 10, total_bytes // 2)))
    for kind, layout, workload in cases:
        speeds = measure(kind, workload, passes)
        figures = (f"{x:.2f}" for ours, theirs in speeds for x in (ours, theirs, ours / theirs))
        yield kind.__name__, layout, *figures


if __name__ == "__main__":
    quick = wants_quick_run(__doc__)
    sides = "Its own client", "Ratio"
    print_table(
        ("Store", "Blocks", "Write, GB/s", *sides, "Read, GB/s", *sides),
        rows(16 << 20, 1) if quick else rows(256 << 20, 5),
    )
