"""Stores and loads through Mooncake Store, with each engine's pool in memory shared with it."""

import contextlib
import ctypes
import os
import sysconfig
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mooncake.store import MooncakeDistributedStore  # type: ignore[import-untyped]

from benchmarks.peers.isolation import listens_on_loopback, server
from ucmd.ctl.bench import host
from ucmd.ctl.bench.workload import PIECES, Workload, seconds_for

_MASTER_PORT, _STORE_PORT = 50051, 50052
_LOCAL_BUFFER_BYTES = 16 << 20
_MAX_THREADS = 8  # As many as ucmd's client takes.
_SHARED_CALL_BYTES = 64 << 20

BatchCall = Callable[[list[str], list[list[int]], list[list[int]]], list[int]]


class Calling(NamedTuple):
    """How an engine divides a pass into calls."""

    threads: int
    call_bytes: int


def describe() -> str:
    return f"Mooncake Store {version('mooncake-transfer-engine-non-cuda')}"


def best_speeds(workload: Workload) -> tuple[float, float]:
    """The steady store and load in GB/s, each for the way of calling that suits it best."""
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    callings = Calling(1, workload.total_bytes), Calling(threads, _SHARED_CALL_BYTES)
    with _servers(2 * workload.total_bytes, threads):
        speeds = [host.copy_speeds(MooncakeEngine, calling, workload) for calling in callings]
    return max(store.steady for store, _ in speeds), max(load.steady for _, load in speeds)


@contextlib.contextmanager
def _servers(segment_bytes: int, threads: int) -> Iterator[None]:
    scripts = Path(sysconfig.get_path("scripts"))
    master = [
        str(scripts / "mooncake_master"),
        "--rpc_address=127.0.0.1",
        f"--rpc_port={_MASTER_PORT}",
        "--metrics_host=127.0.0.1",
        "--enable_metric_reporting=false",
    ]
    store = [
        str(scripts / "mooncake_client"),
        "--host=127.0.0.1",
        f"--port={_STORE_PORT}",
        f"--master_server_address=127.0.0.1:{_MASTER_PORT}",
        "--metadata_server=P2PHANDSHAKE",
        f"--global_segment_size={segment_bytes >> 20}MB",
        f"--threads={threads}",
    ]
    with (
        server(master, lambda: listens_on_loopback(_MASTER_PORT)),
        server(store, lambda: listens_on_loopback(_STORE_PORT)),
    ):
        yield


class MooncakeEngine:
    """The counterpart of `HostEngine`. Building arguments and freeing space are not timed."""

    def __init__(self, calling: Calling, workload: Workload) -> None:
        self._calling = calling
        self._workload = workload
        self._threads = ThreadPoolExecutor(calling.threads)
        self._store = MooncakeDistributedStore()
        size = workload.total_bytes
        if code := self._store.setup_dummy(size, _LOCAL_BUFFER_BYTES, f"127.0.0.1:{_STORE_PORT}"):
            raise RuntimeError(f"Mooncake's setup_dummy returned {code}")
        self._address = self._store.alloc_from_mem_pool(size)
        if code := self._store.register_buffer(self._address, size):
            raise RuntimeError(f"Mooncake's register_buffer returned {code}")
        memory = memoryview((ctypes.c_char * size).from_address(self._address))
        self._pool = np.frombuffer(memory, np.int64).reshape(workload.shape())
        self._pool[:] = 0

    def store(self, number: int) -> float:
        ids = self._workload.store_ids(number)
        self._workload.fill(self._pool, number, ids)
        self._store.remove_all(force=True)  # A full segment fails a put instead of evicting for it.
        return self._seconds(self._store.batch_put_from_multi_buffers, number, ids, 0)

    def load(self, number: int) -> float:
        ids = self._workload.load_ids(number)
        seconds = self._seconds(
            self._store.batch_get_into_multi_buffers, number, ids, self._workload.block_bytes
        )
        self._workload.check(self._pool, number, ids)
        return seconds

    def _seconds(self, call: BatchCall, number: int, ids: list[int], success: int) -> float:
        workload = self._workload
        keys = [key.hex() for key in workload.keys(number)]
        pieces = np.arange(PIECES) * workload.blocks + np.array(ids)[:, None]
        addresses = (self._address + pieces * workload.piece_bytes).tolist()
        sizes = [[workload.piece_bytes] * PIECES] * workload.blocks
        step = max(self._calling.call_bytes // workload.block_bytes, 1)
        starts = range(0, workload.blocks, step)
        columns = [[each[at : at + step] for at in starts] for each in (keys, addresses, sizes)]
        expected = [[success] * len(batch) for batch in columns[0]]
        return seconds_for(lambda: list(self._threads.map(call, *columns)), expected)
