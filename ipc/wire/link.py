"""Keeps a client attached: a thread watches the daemon, and reconnects when it is back."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ucmd import _native
from ucmd.ipc.client.open_namespaces import OpenNamespaces
from ucmd.ipc.faults import Fault, FaultLog, log
from ucmd.ipc.wire.arena_mapping import ArenaKeeper
from ucmd.ipc.wire.attachment import Attachment
from ucmd.ipc.wire.control import DaemonUnavailable, OtherProtocol

_TICK_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 0.02
_LONGEST_RETRY_SECONDS = 0.25
_RETRY_OTHER_PROTOCOL_SECONDS = 30.0  # Or as soon as there is a new socket.


class Link:
    def __init__(
        self,
        candidates: Sequence[Path],
        timeout: float,
        required: bool,
        faults: FaultLog,
        namespaces: OpenNamespaces,
        on_tick: Callable[[], None],
        identity: Mapping[str, str],
    ) -> None:
        self.session: _native.Session | None = None
        self._candidates = candidates
        self._timeout = timeout
        self._faults = faults
        self._namespaces = namespaces
        self._on_tick = on_tick
        self._identity = identity
        self._attachment: Attachment | None = None
        self._keeper = ArenaKeeper()
        self._listeners: list[Callable[[Attachment], None]] = []
        self._changing = threading.Lock()
        self._closing = threading.Event()
        self._refused: tuple[float, list[int]] | None = None  # When, and by which sockets.
        try:
            self._attach()
        except DaemonUnavailable as error:
            if required:
                self._keeper.close()
                raise
            faults.note(Fault.DETACHED, str(error))
        self._thread = threading.Thread(target=self._run, name="ucmd-link", daemon=True)
        self._thread.start()

    def subscribe(self, listener: Callable[[Attachment], None]) -> None:
        """Calls `listener` now, for each new attachment, and for each notice from the daemon."""
        with self._changing:
            self._listeners.append(listener)
            if self._attachment:
                listener(self._attachment)

    def abandon(self) -> None:
        if self._attachment:
            self._attachment.abandon()
        self._keeper.abandon()

    def close(self) -> None:
        self._closing.set()
        if attachment := self._attachment:
            attachment.interrupt()
        self._thread.join()
        self._keeper.close()

    def _attach(self) -> None:
        sockets = self._socket_times()
        if self._refused:
            when, refusers = self._refused
            if sockets == refusers and time.monotonic() < when + _RETRY_OTHER_PROTOCOL_SECONDS:
                raise DaemonUnavailable
        try:
            attachment = Attachment(self._candidates, self._timeout, self._keeper, self._identity)
        except OtherProtocol:
            self._refused = time.monotonic(), sockets
            raise
        except DaemonUnavailable:
            raise
        except OSError as error:
            raise DaemonUnavailable(f"cannot attach to {self._candidates[0]}: {error}") from error
        self._refused = None
        self._namespaces.reopen(attachment)
        self._faults.attached(str(attachment.path))
        with self._changing:
            self._attachment, self.session = attachment, attachment.session
            self._tell_listeners(attachment)

    def _socket_times(self) -> list[int]:
        times = []
        for path in self._candidates:
            with contextlib.suppress(OSError):
                times.append(path.stat().st_ctime_ns)
        return times

    def _tell_listeners(self, attachment: Attachment) -> None:
        for listener in self._listeners:
            listener(attachment)

    def _run(self) -> None:
        retry_seconds = _FIRST_RETRY_SECONDS
        while True:
            if self._attachment:
                self._watch(self._attachment)
                retry_seconds = _FIRST_RETRY_SECONDS
            if not self._closing.is_set():
                self._keeper.watch()
            if self._closing.wait(retry_seconds):
                return
            self._on_tick()
            was_refused = self._refused is not None
            try:
                self._attach()
                log.info("attached to the ucmd daemon at %s", self._faults.socket)
            except DaemonUnavailable as error:
                if self._refused and not was_refused:
                    log.warning("%s; serving misses until then", error)
                retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)

    def _watch(self, attachment: Attachment) -> None:
        try:
            while not self._closing.is_set():
                if attachment.next_notice(_TICK_SECONDS):
                    with self._changing:
                        self._tell_listeners(attachment)
                self._namespaces.close_unused(attachment)
                self._on_tick()
        except OSError as error:
            if not self._closing.is_set():
                reason = str(error) if isinstance(error, DaemonUnavailable) else ""
                self._faults.note(Fault.DETACHED, reason)
        finally:
            with self._changing:
                self._attachment = self.session = None
            attachment.close()
