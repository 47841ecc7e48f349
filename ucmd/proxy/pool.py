"""The engines of one role: sends each request to one that is up, and keeps watch on them."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from ucmd.ipc.text import printable
from ucmd.proxy.prompt import Prompt
from ucmd.proxy.router import Engine, Router

log = logging.getLogger("ucmd.proxy")

_CONNECT_SECONDS = 3
_IDLE_SECONDS = 2  # Under uvicorn's 5, so that no request is sent into a closing connection.
_CHECK_EVERY_SECONDS = 1
_CHECK_TIMEOUT = aiohttp.ClientTimeout(total=10)
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


class Call(NamedTuple):
    method: str
    target: str  # The path and the query, still encoded.
    headers: CIMultiDict[str]
    body: bytes


class NoEngine(Exception):
    pass


def new_session() -> aiohttp.ClientSession:
    """It changes nothing that passes through, and a reply may take as long as its client waits."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


class Pool:
    def __init__(self, session: aiohttp.ClientSession, router: Router) -> None:
        self.engines = router.engines
        self._session = session
        self._router = router

    def is_up(self) -> bool:
        return any(engine.up for engine in self.engines)

    @asynccontextmanager
    async def send(self, call: Call, prompt: Prompt) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a reply whose body is yet to be read. Leaving early hangs up on the engine."""
        untried = self.engines
        dropped = 0
        # A request that two engines dropped may be what kills them, so it goes to no third.
        while untried and dropped < 2:
            engine = self._router.begin(prompt, [each for each in untried if each.up] or untried)
            try:
                try:
                    reply = await self._request(engine, call)
                except aiohttp.ClientError as error:
                    reason = _describe(error)
                    self._set_aside(engine, reason)
                    untried = [each for each in untried if each is not engine]
                    dropped += not isinstance(error, _NOT_SENT)
                    continue
                try:
                    yield reply
                finally:
                    reply.release()
                return
            finally:
                self._router.end(engine)
        raise NoEngine(f"no engine answered; {engine.url}: {reason}")

    async def watch(self, engine: Engine) -> None:
        """Any answer but a server error will do, since not every engine has this path."""
        while True:
            try:
                async with self._session.get(
                    f"{engine.url}/health", timeout=_CHECK_TIMEOUT, allow_redirects=False
                ) as reply:
                    failed = reply.status >= 500 and reply.status != 501
                    problem = f"/health gives {reply.status}" if failed else None
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = _describe(error)
            if problem:
                self._set_aside(engine, problem)
            elif not engine.up:
                engine.up = True
                self._router.forget_shares()
                log.info("%s is up", engine.url)
            await asyncio.sleep(_CHECK_EVERY_SECONDS)

    async def _request(self, engine: Engine, call: Call) -> aiohttp.ClientResponse:
        return await self._session.request(
            call.method,
            URL(engine.url + call.target, encoded=True),
            headers=call.headers,
            data=call.body or None,
            allow_redirects=False,
        )

    def _set_aside(self, engine: Engine, reason: str) -> None:
        if engine.up:
            engine.up = False
            log.warning("%s is set aside until it answers: %s", engine.url, reason)


def _describe(error: Exception) -> str:
    """Some errors would quote the request's URL, whose query may hold a key."""
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its reply is not HTTP"
    if isinstance(error, aiohttp.ClientSSLError | aiohttp.ClientConnectorDNSError):
        return printable(str(error))
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return "it closed the connection"
