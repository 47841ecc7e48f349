"""Times each shared store through two daemons, beside its own client. Use `make bench-stores`."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.report import print_table, verdict, wants_quick_run
from benchmarks.ssd.host import flush, wait_for
from benchmarks.stores.own_clients import THREADS, OwnClient, forget_files
from support import stores
from ucmd import Client
from ucmd.ctl.bench.workload import Worker, Workload, seconds_for
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc import control

_TARGET = 0.8
_WARM_UP_PASSES = 1


class Engine:
    """Both methods return GB/s, between its tensors and the store."""

    def __init__(self, socket: Path, workload: Workload) -> None:
        self._socket, self._workload = socket, workload
        self._pool = workload.host_pool()
        self._pool[:] = 0
        self._client = Client(socket, required=True)
        self._kv = self._client.register("bench", list(self._pool))

    def store(self, number: int) -> float:
        keys, ids = self._workload.keys(number), self._workload.store_ids(number)
        self._workload.fill(self._pool, number, ids)
        seconds = seconds_for(
            lambda: (self._kv.store(keys, ids).wait(), flush(self._socket))[0], len(ids)
        )
        return self._workload.total_bytes / 1e9 / seconds

    def load(self, number: int) -> float:
        keys, ids = self._workload.keys(number), self._workload.load_ids(number)
        start = time.perf_counter()
        self._kv.fetch(keys)
        seconds_for(lambda: self._kv.load(keys[: self._kv.lookup(keys)], ids).wait(), len(ids))
        seconds = time.perf_counter() - start
        self._workload.check(self._pool, number, ids)
        return self._workload.total_bytes / 1e9 / seconds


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
            return worker(Engine, socket)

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
