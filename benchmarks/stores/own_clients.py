"""Each store's own client, moving flat blocks to and from one buffer, with no checksum."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from ucmd.ctl.bench.workload import Workload

_CALL_BLOCKS = 4  # As many bytes as the daemon moves in a call.
THREADS = 1, 4

Blocks = dict[str, "np.ndarray[tuple[int], np.dtype[np.uint8]]"]
Calls = tuple[Callable[[Blocks], object], Callable[[Blocks], object]]


def _files(url: str, memory: np.ndarray) -> Calls:
    root = Path(urlsplit(url).path)

    def write(blocks: Blocks) -> None:
        for name, block in blocks.items():
            (root / name).write_bytes(block)

    def read(blocks: Blocks) -> None:
        for name, block in blocks.items():
            with (root / name).open("rb", buffering=0) as file:
                assert file.readinto(block) == len(block)

    return write, read


def _valkey(url: str, memory: np.ndarray) -> Calls:
    import redis

    server = redis.Redis.from_url(url.replace("valkey", "redis"), socket_read_size=1 << 20)

    def write(blocks: Blocks) -> None:
        server.mset({name: block.data for name, block in blocks.items()})

    def read(blocks: Blocks) -> None:
        assert all(server.mget(blocks))

    return write, read


def _mooncake(url: str, memory: np.ndarray) -> Calls:
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    assert not store.setup(
        "127.0.0.1", "P2PHANDSHAKE", 0, 16 << 20, "tcp", "", urlsplit(url).netloc
    )
    assert not store.register_buffer(memory.ctypes.data, memory.nbytes)

    def columns(blocks: Blocks) -> tuple[list[str], list[int], list[int]]:
        return (
            list(blocks),
            [b.ctypes.data for b in blocks.values()],
            list(map(len, blocks.values())),
        )

    def write(blocks: Blocks) -> None:
        assert not any(store.batch_put_from(*columns(blocks)))

    def read(blocks: Blocks) -> None:
        assert min(store.batch_get_into(*columns(blocks))) > 0

    return write, read


def _yuanrong(url: str, memory: np.ndarray) -> Calls:
    from yr.datasystem import KVClient, WriteMode

    worker = KVClient("127.0.0.1", urlsplit(url).port)
    worker.init()

    def write(blocks: Blocks) -> None:
        worker.mset(list(blocks), [b.data for b in blocks.values()], WriteMode.NONE_L2_CACHE_EVICT)

    def read(blocks: Blocks) -> None:
        for block, found in zip(
            blocks.values(), worker.get_read_only_buffers(list(blocks)), strict=True
        ):
            block[:] = np.frombuffer(found.immutable_data(), np.uint8)

    return write, read


_CLIENTS = {"file": _files, "valkey": _valkey, "mooncake": _mooncake, "yuanrong": _yuanrong}


def forget_files(url: str) -> None:
    """Another host would have none of a directory in its page cache."""
    if url.startswith("file:"):
        os.sync()
        for path in filter(Path.is_file, Path(urlsplit(url).path).rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class OwnClient:
    def __init__(self, url: str, workload: Workload) -> None:
        self._memory = np.random.default_rng(0).integers(256, size=workload.total_bytes, dtype="u1")
        self._blocks = list(self._memory.reshape(workload.blocks, -1))
        self._url = url
        self._calls = _CLIENTS[urlsplit(url).scheme](url, self._memory)

    def speeds(self, threads: int) -> list[float]:
        """Writing and reading, in GB/s."""
        named = [(os.urandom(16).hex(), block) for block in self._blocks]
        batches = [dict(named[at : at + _CALL_BLOCKS]) for at in range(0, len(named), _CALL_BLOCKS)]
        speeds = []
        with ThreadPoolExecutor(threads) as pool:
            for call in self._calls:
                forget_files(self._url)
                start = time.perf_counter()
                list(pool.map(call, batches))
                speeds.append(self._memory.nbytes / 1e9 / (time.perf_counter() - start))
        return speeds
