"""The proxy's life: it listens, serves until a signal, and lets the replies under way end."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
from typing import NamedTuple

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ucmd.proxy.addresses import Sources
from ucmd.proxy.discovery import Discovery
from ucmd.proxy.handoff import HandOff
from ucmd.proxy.pool import Pool, log
from ucmd.proxy.relay import Relay
from ucmd.proxy.upstream import open_session

_DRAIN_SECONDS = 30
_BACKLOG = 2048
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Settings(NamedTuple):
    engines: Sources
    prefills: Sources
    host: str
    port: int
    load_bound: float
    max_body_bytes: int
    prefill_seconds: float
    tokenize: bool


def run(settings: Settings) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A request takes two.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        pool, prefills = (
            stack.enter_context(contextlib.closing(Pool(session, settings.load_bound)))
            for _ in range(2)
        )
        handoff = HandOff(prefills, settings.prefill_seconds) if settings.prefills else None
        server = web.Server(
            Relay(pool, handoff, settings.max_body_bytes, settings.tokenize).handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
        )
        # It waits this long twice: for handlers to end, and again before it cancels them.
        runner = web.ServerRunner(server, shutdown_timeout=_DRAIN_SECONDS / 2)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stop = _stop_on_signal()
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGHUP, log.info, "got SIGHUP, and serving on; SIGTERM stops the proxy"
        )
        await _listen(runner, settings.host, settings.port)
        for sources, each in (settings.engines, pool), (settings.prefills, prefills):
            await stack.enter_async_context(Discovery(sources, each))
        _log_addresses(runner)
        await stop.wait()
        log.info("stopping once the replies under way have ended, or in %d s", _DRAIN_SECONDS)


async def _listen(runner: web.ServerRunner, host: str, port: int) -> None:
    try:
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OSError(
            f"cannot listen on {host} port {port}: {reason}; change --host or --port"
        ) from None


def _log_addresses(runner: web.ServerRunner) -> None:
    for address, bound_port, *_ in runner.addresses:
        log.info(
            "listening on http://%s:%d", f"[{address}]" if ":" in address else address, bound_port
        )


def _stop_on_signal() -> asyncio.Event:
    """A second signal ends the process at once."""
    stop = asyncio.Event()

    def on_signal() -> None:
        stop.set()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stop


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A malformed request gets its 400, and no traceback that quotes its headers."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
