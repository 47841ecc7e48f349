"""systemd's protocols: notifications, the watchdog and socket activation."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

from ucmd.backends.memory.arena_plan import StartError

_FIRST_PASSED_DESCRIPTOR = 3
_EXTENSION_SECONDS = 10


class ServiceManager:
    def __init__(self) -> None:
        """Takes systemd's variables out of the environment, so that no child acts on them."""
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds, watched = (
            os.environ.pop("WATCHDOG_USEC", 0),
            os.environ.pop("WATCHDOG_PID", 0),
        )
        self._watchdog_seconds = int(microseconds) / 1e6 if int(watched) in (0, os.getpid()) else 0
        self._fed = 0.0
        count, receiver = os.environ.pop("LISTEN_FDS", 0), os.environ.pop("LISTEN_PID", 0)
        self._passed = int(count) if int(receiver) == os.getpid() else 0

    def passed_listener(self) -> socket.socket | None:
        if not self._passed:
            return None
        listener = socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR)
        listener.set_inheritable(False)
        kind = (self._passed, listener.family, listener.type)
        if kind != (1, socket.AF_UNIX, socket.SOCK_STREAM) or not isinstance(
            listener.getsockname(), str
        ):
            raise StartError("the socket unit must have one ListenStream=, with a path")
        return listener

    def notify(self, *lines: str) -> None:
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as to,
            ):
                to.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)

    def feed_watchdog(self, check_health: Callable[[], None]) -> None:
        """Call it often. `check_health` must hang if the daemon does."""
        if self._watchdog_seconds and time.monotonic() - self._fed >= self._watchdog_seconds / 4:
            check_health()
            self.notify("WATCHDOG=1")
            self._fed = time.monotonic()

    @contextlib.contextmanager
    def taking_long(self, status: str) -> Iterator[None]:
        """Holds off the start or stop timeout, for work that has its own bound."""
        finished = threading.Event()

        def extend() -> None:
            while not finished.wait(1):
                self.notify(extension)

        extension = f"EXTEND_TIMEOUT_USEC={_EXTENSION_SECONDS * 10**6}"
        self.notify(f"STATUS={status}", extension)
        threading.Thread(target=extend, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
