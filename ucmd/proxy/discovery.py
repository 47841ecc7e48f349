"""Keeps a pool's engines the same as its file and its DNS names have them."""

import asyncio
import functools
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from yarl import URL

from ucmd.ipc.text import printable
from ucmd.proxy.addresses import Hosts, Sources, read_hosts
from ucmd.proxy.pool import Pool, log

_EVERY_SECONDS = 1


class Discovery:
    """A source that fails, or is empty as a file is while it is saved, keeps what it last had."""

    def __init__(self, sources: Sources, pool: Pool) -> None:
        self._fixed, self._pool = sources.hosts, pool
        self._readers: dict[str, Callable[[], Awaitable[Hosts]]] = {
            url: functools.partial(_resolve, url) for url in sources.names
        }
        if sources.file:
            self._readers[str(sources.file)] = functools.partial(_read, sources.file)
        self._found: dict[str, Hosts] = {name: [] for name in self._readers}
        self._problems: dict[str, str] = {}

    async def __aenter__(self) -> None:
        """Returns once each source has been read. Each then has a task, so none delays another."""
        self._apply()
        await asyncio.gather(*map(self._refresh, self._readers))
        self._tasks = [asyncio.create_task(self._follow(name)) for name in self._readers]

    async def __aexit__(self, *error: object) -> None:
        for task in self._tasks:
            task.cancel()

    async def _follow(self, name: str) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            await self._refresh(name)

    async def _refresh(self, name: str) -> None:
        try:
            hosts = await self._readers[name]()
        except ValueError as error:
            if self._problems.get(name) != str(error):
                self._problems[name] = str(error)
                log.warning("%s; the engines stay as they are", printable(str(error)))
            return
        self._problems.pop(name, None)
        if hosts != self._found[name]:
            self._found[name] = hosts
            self._apply()

    def _apply(self) -> None:
        self._pool.set_hosts(self._fixed + [h for hosts in self._found.values() for h in hosts])


async def _read(path: Path) -> Hosts:
    if hosts := await asyncio.to_thread(read_hosts, path):
        return hosts
    raise ValueError(f"{path} lists no engine")


async def _resolve(text: str) -> Hosts:
    url = URL(text)
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            url.raw_host, url.port, type=socket.SOCK_STREAM
        )
    except OSError as error:
        raise ValueError(f"cannot look {url.raw_host} up: {error.strerror}") from None
    # An engine that has an address of each kind must not count twice.
    found = [each for each in found if each[0] == socket.AF_INET] or found
    addresses = sorted({str(each[4][0]) for each in found})
    return [[str(url.with_host(address)).rstrip("/")] for address in addresses]
