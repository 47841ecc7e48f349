"""The one state machine of a drive or a shared store. It tells the core what it may ask for."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from ucmd.ipc.text import printable

log = logging.getLogger("ucmd")

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.05, 10.0
_BRIEF_SECONDS = 1.0  # A durable store waits out a pause that is shorter.


class Health:
    """A backend is `opening`, and then in one of these states.

    - `serving`.
    - `stalled`: jobs have had no answer for a while. New ones pass it by until one comes.
    - `read-only`: a write failed. Writes are tried again, after longer and longer pauses.
    - `failed`: its worker is being replaced, until one opens it.
    - `removed`: a reload has ended its use.
    """

    def __init__(self, name: str, set_service: Callable[[bool, bool, bool], None]) -> None:
        self.state = "opening"
        self.error: str | None = None
        self.setbacks = 0  # How often it has left `serving`.
        self.changed_at = time.monotonic()
        self._name = printable(name)
        self._set_service = set_service
        self._service = False, False, False
        self._mutex = threading.RLock()
        self._open = False
        self._asked_until = 0.0
        self._stalled = False, False  # Reading, and writing.
        self._write_errors: dict[str, str] = {}  # By what failed.
        self._pause = 0.0
        self._retry_at = 0.0
        self._held = 0

    def expect(self, seconds: float) -> None:
        """Lets lookups wait for a backend that is opening for the first time."""
        with self._change():
            self._asked_until = time.monotonic() + seconds

    def opened(self, line: str) -> None:
        with self._change():
            if self.state == "removed":
                return
            log.info("%s", printable(line))
            self._open, self._stalled, self._pause, self._retry_at = True, (False, False), 0, 0
            self._write_errors.clear()

    def failed(self, reason: str, advice: str) -> None:
        with self._change():
            if self.state != "failed":
                log.warning("not using %s: %s; %s", self._name, printable(reason), advice)
            self._open, self._asked_until, self.error = False, 0, reason
            self._enter("failed")

    def removed(self) -> None:
        with self._change():
            self._open, self._asked_until = False, 0
            self._enter("removed")

    def watch(self, reads_stalled: bool, writes_stalled: bool) -> None:
        """Call it often, since it also ends pauses."""
        with self._change():
            self._stalled = reads_stalled, writes_stalled

    def wrote(self, what: str, error: str | None) -> None:
        with self._change():
            now = time.monotonic()
            if error is None:
                self._write_errors.pop(what, None)
                return
            if (
                not self._write_errors
                and self._open
                and now > self._retry_at + _LONGEST_RETRY_SECONDS
            ):
                log.warning(
                    "cannot write to %s: %s; still reading it", self._name, printable(error)
                )
                self._pause = 0
            self._write_errors[what] = self.error = error
            if now >= self._retry_at:  # Jobs that failed together count once.
                self._pause = min(
                    max(2 * self._pause, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS
                )
                self._retry_at = now + self._pause

    @contextlib.contextmanager
    def writes_held(self) -> Iterator[None]:
        with self._change():
            self._held += 1
        try:
            yield
        finally:
            with self._change():
                self._held -= 1

    @contextlib.contextmanager
    def _change(self) -> Iterator[None]:
        """The core hears of a change before `stats` can show it."""
        with self._mutex:
            yield
            now, stalled = time.monotonic(), any(self._stalled)
            readable = not self._stalled[0] if self._open else now < self._asked_until
            # Blocks that the index cannot list would be written in vain.
            paused = self._held > 0 or now < self._retry_at or "index" in self._write_errors
            working = self._open and not stalled
            brief = self._pause < _BRIEF_SECONDS and "index" not in self._write_errors
            service = readable, working and not paused, working and paused and brief
            if service != self._service:
                self._service = service
                self._set_service(*service)
            if self._open:
                self.error = self.error if self._write_errors else None
                self._enter("stalled" if stalled else "read-only" if self.error else "serving")

    def _enter(self, state: str) -> None:
        if state != self.state:
            self.setbacks += self.state == "serving"
            self.state, self.changed_at = state, time.monotonic()
