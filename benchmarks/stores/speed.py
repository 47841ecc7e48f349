"""Times each shared store through two daemons, beside its own client. Use `make bench-stores`."""

import contextlib
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks.flushing_engine import FlushingEngine
from benchmarks.report import print_table, verdict, wants_quick_run
from benchmarks.ssd.host import wait_for
from benchmarks.stores.own_clients import THREADS, OwnClient, forget_files
from support import stores
from ucmd.ctl.bench.workload import Worker, Workload
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc import control

_TARGET = 0.8
_WARM_UP_PASSES = 1


def rows_of(kind: type, workload: Workload, passes: int) -> Iterator[tuple[str, ...]]:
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
            speeds.append([(write, read), *(own.call("speeds", threads) for threads in THREADS)])
    through_ucmd, *by_threads = np.median(speeds[_WARM_UP_PASSES:], axis=0)
    best = np.max(by_threads, axis=0)
    for work, ours, theirs in zip(("write", "read"), through_ucmd, best, strict=True):
        figures = f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"
        yield f"{kind.__name__}, {work}", *figures, verdict(ours / theirs >= _TARGET)


if __name__ == "__main__":
    quick = wants_quick_run(__doc__)
    blocks = Workload(2 << 20, (16 if quick else 256) << 20)
    kinds = stores.Directory, stores.Valkey, stores.Mooncake, stores.Yuanrong
    print_table(
        ("Store", "ucmd, GB/s", "Its own client, GB/s", "Ratio", f"At least {_TARGET}"),
        (row for kind in kinds for row in rows_of(kind, blocks, 1 if quick else 5)),
    )
