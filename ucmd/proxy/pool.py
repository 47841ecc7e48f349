"""The engines of one role: sends each request to one that is up, and keeps watch on them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import aiohttp

from ucmd.proxy.addresses import Hosts
from ucmd.proxy.prompt import Prompt
from ucmd.proxy.router import Engine, Router
from ucmd.proxy.upstream import Call, NotSent, Reply, Unreachable, Upstream, UpstreamError

log = logging.getLogger("ucmd.proxy")
T = TypeVar("T")

_CHECK = Call("GET", "/health", [], b"")
_CHECK_EVERY_SECONDS = 1
_LONGEST_CHECK_SECONDS = 10


class Pool:
    def __init__(self, session: aiohttp.ClientSession, load_bound: float) -> None:
        self._session = session
        self._router = Router([], load_bound)
        self._upstreams: dict[Engine, Upstream] = {}
        self._watches: set[asyncio.Task[None]] = set()

    def members(self) -> list[Engine]:
        """With those that are draining."""
        return list(self._upstreams)

    def is_up(self) -> bool:
        return any(engine.up for engine in self._router.engines)

    def set_hosts(self, hosts: Hosts) -> None:
        """An engine that is left out gets no more requests, and goes when its last has ended."""
        self._router.set_hosts(hosts, self._upstreams)
        listed = set(self._router.engines)
        for engine in self._upstreams:
            if engine not in listed and not engine.draining:
                log.info("%s is draining", engine.url)
            engine.draining = engine not in listed
        for engine in self._router.engines:
            if engine not in self._upstreams:
                log.info("%s is added", engine.url)
                self._upstreams[engine] = Upstream(self._session, engine.url)
                self._watches.add(watch := asyncio.create_task(self._watch(engine)))
                watch.add_done_callback(self._watches.discard)

    def close(self) -> None:
        for watch in self._watches:
            watch.cancel()

    async def send(self, call: Call, prompt: Prompt, read: Callable[[Reply], Awaitable[T]]) -> T:
        """Has `read` take the reply. Ending early, or being cancelled, hangs up on the engine."""
        tried: set[Engine] = set()
        dropped, problem = 0, "there is none"
        # A request that two engines dropped may be what kills them, so it goes to no third.
        while (untried := self._except(tried)) and dropped < (2 if call.repeatable else 1):
            engine = self._router.begin(prompt, [each for each in untried if each.up] or untried)
            tried.add(engine)
            try:
                reply = await self._upstreams[engine].request(call)
            except UpstreamError as error:
                problem = f"{engine.url}: {error}"
                engine.failures += 1
                self._set_aside(engine, str(error))
                dropped += not isinstance(error, NotSent)
            else:
                try:
                    may_be_elsewhere = call.names_a_response and reply.status == 404
                    if not (may_be_elsewhere and any(each.up for each in self._except(tried))):
                        return await read(reply)
                finally:
                    engine.failures += reply.was_cut_short
                    reply.release()
            finally:
                self._router.end(engine)
        raise UpstreamError(f"no engine answered; {problem}")

    def _except(self, tried: set[Engine]) -> list[Engine]:
        return [engine for engine in self._router.engines if engine not in tried]

    async def _watch(self, engine: Engine) -> None:
        """It goes on while the engine drains, so that no request hangs there either."""
        while engine.in_flight or not engine.draining:
            if problem := await _check(self._upstreams[engine]):
                self._set_aside(engine, problem)
            elif not engine.up:
                engine.up = True
                self._router.forget_shares()
                log.info("%s is up", engine.url)
            await asyncio.sleep(_CHECK_EVERY_SECONDS)
        del self._upstreams[engine]
        log.info("%s is removed", engine.url)

    def _set_aside(self, engine: Engine, reason: str) -> None:
        if engine.up:
            engine.up = False
            log.warning("%s is set aside until it answers: %s", engine.url, reason)


async def _check(upstream: Upstream) -> str | None:
    """Returns what is wrong. Not every engine has this path, so 404 and 501 will do."""
    try:
        async with asyncio.timeout(_LONGEST_CHECK_SECONDS):
            reply = await upstream.request(_CHECK)
    except TimeoutError:
        upstream.time_out(_LONGEST_CHECK_SECONDS)  # A frozen engine never closes a connection.
        return "it timed out"
    except UpstreamError as error:
        if isinstance(error, Unreachable):
            upstream.time_out(_LONGEST_CHECK_SECONDS)
        return str(error)
    reply.release()
    return f"/health gives {reply.status}" if reply.status >= 500 and reply.status != 501 else None
