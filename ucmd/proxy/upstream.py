"""Requests to one engine, through aiohttp's client, which is told to change nothing."""

import asyncio
import contextlib
import errno
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import aiohttp
from yarl import URL

Headers = list[tuple[bytes, bytes]]

_CONNECT_SECONDS = 3
_IDLE_SECONDS = 2  # Under uvicorn's 5, so that no request is sent into a closing connection.


class Call(NamedTuple):
    method: str
    target: str  # The path and the query, still encoded.
    headers: Headers  # All but Host and Content-Length.
    body: bytes
    repeatable: bool = True  # Whether a second engine may get it after one that may have acted.
    names_a_response: bool = False  # Only the engine that stored that can serve it.


class UpstreamError(Exception):
    """Its text never quotes a request."""


class NotSent(UpstreamError):
    pass


class Unreachable(NotSent):
    """A connection timed out or had no route, as when its host has gone."""


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
    )


class Upstream:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._waits: dict[asyncio.Timeout, float] = {}  # Since when.

    async def request(self, call: Call) -> "Reply":
        """Returns once the reply's head is here. It must then be released."""
        async with self.waiting():
            response = await self._session.request(
                call.method,
                URL(self._url + call.target, encoded=True),
                headers=as_text(call.headers),
                data=call.body or None,
                allow_redirects=False,
            )
        return Reply(self, response)

    def time_out(self, seconds: float) -> None:
        """Fails each exchange that has waited that long for the engine's next bytes."""
        for timeout, since in self._waits.items():
            if since < time.monotonic() - seconds and not timeout.expired():
                timeout.reschedule(0)

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Encloses every wait for the engine."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._waits[timeout] = time.monotonic()
                try:
                    yield
                finally:
                    del self._waits[timeout]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _translate(error) from None


class Reply:
    """It is read only as fast as it is asked for, so a slow client slows its engine's stream."""

    def __init__(self, upstream: Upstream, response: aiohttp.ClientResponse) -> None:
        self._upstream, self._body = upstream, response.content
        self.status, self.headers = response.status, response.raw_headers
        self.length = response.content_length
        self.was_cut_short = False
        self.release = response.release  # It hangs up, unless the reply has ended.

    @property
    def ended(self) -> bool:
        return self._body.is_eof()

    async def read_some(self) -> bytes:
        """Empty at the end."""
        return await self._read(self._body.readany)

    async def read_all(self) -> bytes:
        return await self._read(self._body.read)

    async def _read(self, read: Callable[[], Awaitable[bytes]]) -> bytes:
        try:
            async with self._upstream.waiting():
                return await read()
        except UpstreamError:
            self.was_cut_short = True
            raise


def as_text(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode(), value.decode(errors="replace")) for name, value in headers]


def _translate(error: Exception) -> UpstreamError:
    match error:
        case aiohttp.ConnectionTimeoutError():
            return Unreachable("it timed out")
        case TimeoutError():
            return UpstreamError("it timed out")
        case aiohttp.ClientSSLError():
            return NotSent(str(error.__cause__))
        case aiohttp.ClientConnectorError(errno=int(number)) if number > 0:
            return (Unreachable if number == errno.EHOSTUNREACH else NotSent)(os.strerror(number))
        case aiohttp.ClientConnectorError():
            return NotSent(error.strerror or "it cannot be reached")
        case aiohttp.ClientResponseError():
            return UpstreamError("its reply is not HTTP")
    return UpstreamError("it closed the connection")
