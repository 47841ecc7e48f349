"""Valkey or Redis, alone or as a cluster."""

from collections.abc import Iterable, Sequence
from typing import Any

import redis

from ucmd.backends.compression import scatter
from ucmd.backends.shared.store import Records, SharedStore

_READ_BYTES = 1 << 20


class ValkeyStore(SharedStore):
    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme = "unix" if scheme.endswith("+unix") else scheme.replace("valkey", "redis")
        url = f"{scheme}://{rest}"
        options: dict[str, Any] = {"socket_connect_timeout": 5, "socket_read_size": _READ_BYTES}
        self._server: Any = redis.Redis.from_url(url, **options)
        if self._server.info("cluster").get("cluster_enabled"):
            self._server = redis.RedisCluster.from_url(url, **options)

    def contains(self, names: Sequence[str]) -> list[bool]:
        return list(map(bool, self._each(("TOUCH", name) for name in names)))

    def put(self, records: Records) -> None:
        """Writes the commands itself, since the client would copy each value twice."""
        parts: dict[Any, list[list[bytes | memoryview]]] = {}
        for name, buffers in records:
            size = sum(map(len, buffers))
            start = f"*3\r\n$3\r\nSET\r\n${len(name)}\r\n{name}\r\n${size}\r\n".encode()
            parts.setdefault(self._pool_of(name), []).append([start, *buffers, b"\r\n"])
        for pool, commands in parts.items():
            connection = pool.get_connection()
            try:
                connection.send_packed_command([part for each in commands for part in each])
                for _ in commands:
                    connection.read_response()
            except Exception:
                connection.disconnect()  # Replies may be left unread.
                raise
            finally:
                pool.release(connection)

    def get(self, records: Records) -> list[int]:
        values = self._each(("GET", name) for name, _ in records)
        pairs = zip(values, records, strict=True)
        return [scatter(value or b"", buffers) for value, (_, buffers) in pairs]

    def delete(self, names: Sequence[str]) -> None:
        self._each(("DEL", name) for name in names)

    def _pool_of(self, name: str) -> Any:
        server = self._server
        if isinstance(server, redis.RedisCluster):
            server = server.get_redis_connection(server.get_node_from_key(name))
        return server.connection_pool

    def _each(self, commands: Iterable[tuple[str, str]]) -> list[Any]:
        pipeline = self._server.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute())
