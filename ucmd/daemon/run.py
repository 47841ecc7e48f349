"""The daemon's life, from claiming its socket to freeing its arena or handing it on."""

import contextlib
import functools
import logging
import os
import resource
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn

from ucmd import _native
from ucmd.backends.memory.arena_plan import StartError
from ucmd.backends.memory.segments import NamedSegments
from ucmd.daemon import cache_start
from ucmd.daemon.attachments import Attachments
from ucmd.daemon.backend.backend import Host
from ucmd.daemon.backend.backends import Backends
from ucmd.daemon.backend.drive_check import check_drives
from ucmd.daemon.config import Config, Source
from ucmd.daemon.control_server import ControlServer
from ucmd.daemon.erasure import erase_arena
from ucmd.daemon.event_feed import EventFeed
from ucmd.daemon.listener import BACKLOG, bind, claim_path
from ucmd.daemon.maintenance import Maintenance
from ucmd.daemon.pins import serve_pins
from ucmd.daemon.pools import HbmPools
from ucmd.daemon.reload import Reloader
from ucmd.daemon.report import Reporter
from ucmd.daemon.resizer import Resizer, planned_size
from ucmd.daemon.systemd import ServiceManager
from ucmd.daemon.trace_feed import TraceFeed
from ucmd.ipc.text import format_size, printable

log = logging.getLogger("ucmd")

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# How long serving waits for the drives' indexes. An adopted arena has hits to give meanwhile.
_COLD_OPEN_SECONDS = 20.0
_WARM_OPEN_SECONDS = 1.2


class _Stop(BaseException):
    def __init__(self, hand_on: bool) -> None:
        self.hand_on = hand_on


class _StopSignals:
    """The first to arrive raises _Stop in the main thread, wherever that is."""

    def __init__(self) -> None:
        self._received: int | None = None
        sys.unraisablehook = self._report_lost
        for number in _STOP_SIGNALS:
            signal.signal(number, self._receive)

    def check(self) -> None:
        """Raises it again, for it is lost if it interrupts a finalizer or a thread's start."""
        if self._received:
            raise _Stop(hand_on=self._received == signal.SIGUSR1)

    def _receive(self, number: int, frame: object) -> None:
        if not self._received:  # A second signal must not cut the clean-up short.
            self._received = number
            self.check()

    @staticmethod
    def _report_lost(lost: "sys.UnraisableHookArgs") -> None:
        if not isinstance(lost.exc_value, _Stop):
            sys.__unraisablehook__(lost)


def run(source: Source, loaded: Config) -> NoReturn:
    config = loaded
    # Threads and child processes inherit the mask, so a SIGHUP ends none of them.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    manager = ServiceManager()
    if passed := manager.passed_listener():
        if config.socket_group is not None or "socket_mode" in config.model_fields_set:
            log.warning("the socket is systemd's, so set its group and mode in ucmd.socket")
        path = Path(passed.getsockname())
        mode = f"{path.stat().st_mode & 0o666:o}"
        config = config.model_copy(update={"socket": path, "socket_mode": mode})
    with contextlib.suppress(_Stop):
        signals = _StopSignals()
        with contextlib.nullcontext() if passed else claim_path(config.socket):
            _Life(source, loaded, config, manager, passed, signals).live()
    os._exit(0)  # A thread may be waiting for a drive that hangs.


def _reload(reloader: Reloader) -> None:
    with contextlib.suppress(StartError):  # It has been logged.
        reloader.reload()


def _resized(attachments: Attachments, backends: Backends) -> None:
    attachments.notify_resized()
    backends.reopen_registered_stores()


class _Life:
    def __init__(
        self,
        source: Source,
        loaded: Config,
        config: Config,
        manager: ServiceManager,
        passed: socket.socket | None,
        signals: _StopSignals,
    ) -> None:
        """`config` is what was `loaded`, but with any socket that systemd has passed."""
        self._source = source
        self._loaded = loaded
        self._config = config
        self._manager = manager
        self._passed = passed
        self._signals = signals
        self._segments = NamedSegments(config.socket)
        self._backends: Backends | None = None
        self._reporter: Future[Reporter] = Future()
        self._worth_keeping = True  # Whether the next start could adopt the arena, to some use.

    def live(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                self._serve(stack)
        except _Stop as stop:
            self._worth_keeping &= stop.hand_on
            self._manager.notify("STOPPING=1")
            stores = " and the shared stores" if self._backends and self._backends.stores else ""
            with self._manager.taking_long(f"Writing to SSD{stores}"):
                self._write_out()
            if self._worth_keeping:
                log.info("leaving the arena for the next start")
        finally:
            if self._backends:
                self._backends.close()
            if self._worth_keeping:
                self._segments.leave()
            else:
                self._segments.remove()

    def _prepare(self, stack: contextlib.ExitStack) -> socket.socket:
        """Takes all that could refuse the start, other than memory, and destroys nothing."""
        config = self._config
        listener = self._passed or stack.enter_context(
            bind(config.socket, int(config.socket_mode, 8), config.socket_group)
        )
        if config.metrics:
            from ucmd.daemon.metrics import serve_metrics  # Others need not pay for its import.

            serve_metrics(*config.metrics, lambda: self._reporter.result().stats())
        check_drives(config.ssd)
        return listener

    def _serve(self, stack: contextlib.ExitStack) -> NoReturn:
        config = self._config
        listener = self._prepare(stack)
        with self._manager.taking_long("Allocating the arena"):
            arena, rings, earlier, adopted = cache_start.start(config, self._segments)
            self._worth_keeping = adopted
            named = arena.plan.backing == "shm"
            attachments = Attachments(
                rings, arena, self._segments.lock_prefix if named else None, earlier
            )
            self._backends = backends = Backends(Host(rings, arena, attachments.new_lock))
            resizer = Resizer(rings, arena, functools.partial(_resized, attachments, backends))
            resizer.resize(planned_size(arena, config.dram))
            backends.follow(config, resizer.size)
            backends.await_drives(_WARM_OPEN_SECONDS if adopted else _COLD_OPEN_SECONDS)
        add_tier = functools.partial(cache_start.add_pool_tier, config, rings)
        pools = HbmPools(config.hbm, add_tier, rings, attachments.notify_gpu_users)
        stack.callback(pools.close)
        stack.callback(attachments.close)
        if not self._passed:
            listener.listen(BACKLOG)
            stack.callback(listener.close)  # Before clients are let go, or they would queue on it.
        erase = functools.partial(erase_arena, rings, arena.mapping, attachments, resizer.lock)
        maintenance = Maintenance(rings, backends, erase)
        maintenance.set_max_age(config.max_age)
        reloader = Reloader(
            self._source, self._loaded, rings, arena, resizer, backends, maintenance
        )
        reporter = Reporter(
            config, lambda: reloader.config, arena, rings, attachments, pools, backends
        )
        self._reporter.set_result(reporter)
        server = ControlServer(
            listener,
            config.socket_mode != "600",
            attachments,
            pools,
            reporter,
            TraceFeed(rings),
            EventFeed(rings),
            maintenance,
            reloader,
            functools.partial(serve_pins, rings, reporter),
        )
        self._worth_keeping = named
        status = printable(
            f"serving {format_size(resizer.size)} of "
            f"{'locked' if arena.locked else 'unlocked'} DRAM ({arena.plan.backing}) "
            f"on {config.socket}"
        )
        log.info("%s", status)
        self._manager.notify("READY=1", f"STATUS={status}")
        server.serve_forever(lambda: self._tick(rings, reloader))

    def _tick(self, rings: _native.RingServer, reloader: Reloader) -> None:
        self._signals.check()
        if signal.sigtimedwait([signal.SIGHUP], 0):
            threading.Thread(target=_reload, args=(reloader,), daemon=True).start()
        self._manager.feed_watchdog(rings.ping)

    def _write_out(self) -> None:
        """Of an arena that is handed on, the next daemon writes what is left to write."""
        if self._backends is None:
            return
        try:
            if self._worth_keeping:
                self._backends.save(sync=False)
            else:
                self._backends.flush(opening_too=False)
        except OSError as error:
            log.warning("stopping without a full flush: %s", printable(str(error)))
