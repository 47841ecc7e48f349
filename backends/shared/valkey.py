"""Valkey or Redis, alone or as a cluster."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import redis

from ucmd.backends.compression import scatter
from ucmd.backends.shared.store import Records, SharedStore
from ucmd.backends.shared.url import expiry_of, without_option

_READ_BYTES = 1 << 20
_SCAN_KEYS = 1000
_NO_EXPIRY = -1


class ValkeyStore(SharedStore):
    """Every key expires, since a server with a volatile-* policy evicts no others."""

    def __init__(self, url: str) -> None:
        self._seconds = expiry_of(url)
        scheme, _, rest = without_option(url, "expire").partition("://")
        scheme = "unix" if scheme.endswith("+unix") else scheme.replace("valkey", "redis")
        url = f"{scheme}://{rest}"
        options: dict[str, Any] = {"socket_connect_timeout": 5, "socket_read_size": _READ_BYTES}
        self._server: Any = redis.Redis.from_url(url, **options)
        with contextlib.suppress(redis.ResponseError):  # It is alone. INFO is often forbidden.
            self._server.execute_command("CLUSTER SLOTS")
            self._server = redis.RedisCluster.from_url(url, **options)
        threading.Thread(target=self._expire_old_keys, daemon=True).start()

    def contains(self, names: Sequence[str]) -> list[bool]:
        try:
            found = self._each(("EXPIRE", name, self._seconds) for name in names)
        except redis.ResponseError:  # It is a replica, or this user may only read.
            found = self._each(("TOUCH", name) for name in names)
        return list(map(bool, found))

    def contains_untouched(self, names: Sequence[str]) -> list[bool]:
        return list(map(bool, self._each(("EXISTS", name) for name in names)))

    def put(self, records: Records) -> None:
        # The client sends a memoryview as it is, but would copy bytes again.
        values = ((name, np.concatenate(buffers).data) for name, buffers in records)
        self._each(("SET", name, value, "EX", self._seconds) for name, value in values)

    def get(self, records: Records) -> list[int]:
        values = self._each(("GET", name) for name, _ in records)
        pairs = zip(values, records, strict=True)
        return [scatter(value or b"", buffers) for value, (_, buffers) in pairs]

    def delete(self, names: Sequence[str]) -> None:
        self._each(("DEL", name) for name in names)

    def list_names(self, prefix: str) -> Iterator[Sequence[str]]:
        nodes = [self._server]
        if isinstance(self._server, redis.RedisCluster):
            nodes = list(map(self._server.get_redis_connection, self._server.get_primaries()))
        for node in nodes:
            cursor = None
            while cursor != 0:
                cursor, names = node.scan(cursor or 0, match=f"{prefix}*", count=_SCAN_KEYS)
                yield [name.decode(errors="replace") for name in names]

    def get_heads(self, names: Sequence[str], size: int) -> list[bytes | None]:
        """A server before 7.2 knows no NO-TOUCH, so there a sweep makes all keys look fresh."""
        server, by_node = self._server, defaultdict[Any, list[str]](list)
        for name in names:
            is_cluster = isinstance(server, redis.RedisCluster)
            node = (
                server.get_redis_connection(server.get_node_from_key(name))
                if is_cluster
                else server
            )
            by_node[node].append(name)
        heads: dict[str, Any] = {}
        for node, own in by_node.items():
            pipeline = node.pipeline(transaction=False).execute_command("CLIENT", "NO-TOUCH", "ON")
            for name in own:
                pipeline.getrange(name, 0, size - 1)
            pipeline.execute_command("CLIENT", "NO-TOUCH", "OFF")
            heads.update(zip(own, pipeline.execute(raise_on_error=False)[1:-1], strict=True))
        # A key may have moved to another node.
        failed = [name for name, head in heads.items() if isinstance(head, Exception)]
        heads.update(
            zip(failed, self._each(("GETRANGE", n, 0, size - 1) for n in failed), strict=True)
        )
        return [heads[name] or None for name in names]

    def _expire_old_keys(self) -> None:
        """Those of ucmd 0.1 have no expiry, and most will never be used again."""
        with contextlib.suppress(redis.RedisError, redis.exceptions.RedisClusterException):
            for names in self.list_names(f"ucmd1-{'[0-9a-f]' * 32}-"):
                left = zip(names, self._each(("TTL", name) for name in names), strict=True)
                self.contains([name for name, seconds in left if seconds == _NO_EXPIRY])
                time.sleep(0.01)

    def _each(self, commands: Iterable[tuple[object, ...]]) -> list[Any]:
        """In a cluster, the pipeline follows keys that are being moved."""
        pipeline = self._server.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies = list(pipeline.execute(raise_on_error=False))
        for error in (reply for reply in replies if isinstance(reply, Exception)):
            raise error  # The client's own would quote the command, and so a block's bytes.
        return replies
