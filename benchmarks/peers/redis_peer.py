"""Lookups by `EXISTS` on a Unix socket."""

import contextlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import hiredis
import redis

from benchmarks.peers.isolation import server
from ucmd.ctl.bench import host


@contextlib.contextmanager
def redis_client() -> Iterator[redis.Redis]:
    with tempfile.TemporaryDirectory(prefix="ucmd-redis-") as directory:
        socket = Path(directory, "redis.sock")
        flags = ["--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", directory]
        with (
            server(["redis-server", *flags], socket.exists),
            redis.Redis(unix_socket_path=str(socket)) as client,
        ):
            yield client


def describe() -> str:
    banner = subprocess.check_output(["redis-server", "--version"], text=True)
    return f"Redis {banner.partition('v=')[2].split()[0]} with hiredis {hiredis.__version__}"


def stored_lookup(client: redis.Redis, count: int) -> Callable[[], object]:
    keys = list(host.lookup_keys(count))
    client.mset(dict.fromkeys(keys, b"1"))
    return lambda: client.exists(*keys)
