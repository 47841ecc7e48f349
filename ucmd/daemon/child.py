"""The supervisor of the daemon's child processes: the workers of its backends and GPU pools."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 10.0
_STEADY_SECONDS = 60.0  # A child that lasted this long is replaced at once.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)


class Child:
    """One process, and a socket to it. It dies with the thread that started it."""

    def __init__(self, module: str, env: Mapping[str, str] | None) -> None:
        self.failure: str | None = None
        self.connection, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,  # A store's client may print a password.
                stderr=subprocess.DEVNULL,
                env=env,
                start_new_session=True,
                umask=0o077,  # Whatever files it makes are private.
            )
        self.pid = self._process.pid

    def kill(self, reason: str) -> None:
        """The first reason stays. Whoever is using the socket gets an error."""
        self.failure = self.failure or reason
        self._process.kill()
        with contextlib.suppress(OSError):  # One that is stuck in the kernel does not close it.
            self.connection.shutdown(socket.SHUT_RDWR)

    def wait(self) -> bool:
        """Returns, once it can touch no memory, whether it crashed."""
        return -self._process.wait() in _CRASHES


class Supervisor:
    """Keeps one child running, in a thread of its own.

    `serve` works with a child until it raises OSError. `on_failure` is told why at once, and
    `on_exit` is called when the child has gone, which on a hung mount can be much later.
    """

    def __init__(
        self,
        module: str,
        serve: Callable[[Child], None],
        on_failure: Callable[[str], None],
        on_exit: Callable[[bool], None] = lambda crashed: None,
        env: Mapping[str, str] | None = None,
        restart: bool = True,
    ) -> None:
        self.child: Child | None = None
        self._closed = threading.Event()

        def live() -> None:
            child = None
            try:
                self.child = child = Child(module, env)
                if not self._closed.is_set():
                    serve(child)
                reason = "its process died"
            except OSError as error:
                reason = error.strerror or str(error)
            if child:
                child.kill(reason)
            if not self._closed.is_set():
                on_failure(child.failure or reason if child else reason)
            if child:
                with child.connection:
                    on_exit(child.wait())

        def keep() -> None:
            pause = 0.0
            while not self._closed.wait(pause):
                started = time.monotonic()
                live()
                if not restart:
                    return
                steady = time.monotonic() - started > _STEADY_SECONDS
                pause = min(0 if steady else 2 * pause, _LONGEST_RETRY_SECONDS)
                pause = max(pause, _FIRST_RETRY_SECONDS)

        self._thread = threading.Thread(target=keep, name="ucmd-child", daemon=True)

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if child := self.child:
            child.kill("the daemon is stopping")

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def has_ended(self) -> bool:
        return not self._thread.is_alive()
