"""This process's mapping of an arena, which outlives a daemon that leaves the arena to the next."""

import contextlib
import io
import os
import resource
import threading
import time

from ucmd import _native

_POPULATE_STEP_BYTES = 32 << 20  # Each step holds the process's memory map, so keep it short.
_WATCH_SECONDS = 0.05
_UNSEEN_SECONDS = 30.0


class ArenaMapping(_native.Mapping):
    """It gives no right to any page. That comes with an attachment's lock and its grants."""

    def __init__(self, arena_id: bytes, descriptor: int, size: int, most: int) -> None:
        """It reaches as far as the arena can grow, unless this process is short of addresses."""
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        super().__init__(descriptor, size if is_limited else most)
        self.id = arena_id
        self.file = io.FileIO(os.dup(descriptor), "r+")
        self.cleanups = contextlib.ExitStack()  # Undone before the arena is unmapped.
        self._populated = 0

    def populate_more(self, arena_bytes: int) -> bool:
        """Fills in some page tables, and returns whether there were any left to fill in."""
        self._populated = min(self._populated, arena_bytes)
        if size := min(arena_bytes - self._populated, _POPULATE_STEP_BYTES):
            self.populate(self._populated, size)
            self._populated += size
        return size > 0

    def may_be_adopted(self, detached_seconds: float) -> bool:
        """Whether a daemon could still find it by its name."""
        status = os.fstat(self.file.fileno())
        if not status.st_nlink:
            return False
        with contextlib.suppress(OSError):
            if os.path.samestat(
                status, os.stat(os.readlink(f"/proc/self/fd/{self.file.fileno()}"))
            ):
                return True
        # It is in a /dev/shm that we cannot see, which may have ended with its container.
        return detached_seconds < _UNSEEN_SECONDS

    def close(self) -> None:
        self.cleanups.close()
        super().close()
        self.file.close()


class ArenaKeeper:
    """Keeps the mapping from one attachment to the next, as mapping and registering are slow.

    The host gets an arena's memory back only when every process has let go of it. So between
    attachments a thread watches for the arena to go, even while a handshake blocks the caller.
    """

    def __init__(self) -> None:
        self._arena: ArenaMapping | None = None
        self._watcher: threading.Thread | None = None
        self._stopping = threading.Event()

    def take(self, arena_id: bytes, descriptor: int, size: int, most: int) -> ArenaMapping:
        """The mapping of the arena that a daemon offers. No earlier session may be open."""
        self._stop_watching()
        if self._arena is None or self._arena.id != arena_id or self._arena.size < size:
            self._let_go()
            self._arena = ArenaMapping(arena_id, descriptor, size, most)
        return self._arena

    def watch(self) -> None:
        """Lets go of the arena once it is gone. The last session must be closed."""
        if self._watcher is None and (arena := self._arena):
            watcher = threading.Thread(
                target=self._watch, args=(arena,), name="ucmd-arena", daemon=True
            )
            try:
                watcher.start()
                self._watcher = watcher
            except RuntimeError:  # The process is at its limit of threads, or is ending.
                self._let_go()

    def abandon(self) -> None:
        """In a forked child, whose copy of the descriptor would keep the memory allocated."""
        if arena := self._arena:
            arena.file.close()

    def close(self) -> None:
        self._stop_watching()
        self._let_go()

    def _watch(self, arena: ArenaMapping) -> None:
        start = time.monotonic()
        while arena.may_be_adopted(time.monotonic() - start):
            if self._stopping.wait(_WATCH_SECONDS):
                return
        self._let_go()

    def _stop_watching(self) -> None:
        if watcher := self._watcher:
            self._stopping.set()
            watcher.join()
            self._watcher = None
            self._stopping.clear()

    def _let_go(self) -> None:
        if arena := self._arena:
            arena.close()
            self._arena = None
