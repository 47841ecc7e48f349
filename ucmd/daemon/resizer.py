"""Makes DRAM larger or smaller while engines use it."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable

from ucmd import _native
from ucmd.backends.memory.arena import Arena
from ucmd.backends.memory.arena_plan import StartError, check_lock, check_room, whole_pages
from ucmd.ipc.text import format_size

log = logging.getLogger("ucmd")

_PATIENCE_SECONDS = 2.0  # For copies that are under way. After that, a thread waits for them.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.01, 1.0


def planned_size(arena: Arena, size: int | None) -> int:
    """The size that a setting stands for. Raises StartError if the arena cannot have it."""
    plan = arena.plan
    size = plan.size if size is None else whole_pages(size, plan.page_bytes, plan.backing)
    if size > plan.size:
        larger = dataclasses.replace(plan, size=size)
        check_room(larger, held=plan.reserved_bytes)
        if plan.lock:
            check_lock(larger)
    if size > arena.mapping.size:
        raise StartError(
            f"DRAM cannot grow past {format_size(arena.mapping.size)} until a restart, "
            "because of `ulimit -v` or `ulimit -f`"
        )
    return size


class Resizer:
    """The cache keeps to a smaller size at once. The arena follows when nobody uses its tail."""

    def __init__(
        self, rings: _native.RingServer, arena: Arena, on_resized: Callable[[], None]
    ) -> None:
        self.size = arena.plan.size
        self.lock = threading.Lock()  # Whoever holds it may touch any page of the arena.
        self._rings = rings
        self._arena = arena
        self._on_resized = on_resized
        self._waiting = False

    def resize(self, size: int) -> int:
        """Returns how many bytes go back to the host only later."""
        with self.lock:
            if size > self._arena.plan.size:
                self._arena.grow(size)
                self._announce()
                self._on_resized()
            try:
                self._rings.resize_dram(size // self._arena.plan.page_bytes)
            except OSError as error:
                self._release()
                raise StartError(f"cannot enlarge the index: {error.strerror}") from None
            self.size = size
        if self._release_within(_PATIENCE_SECONDS):
            return 0
        with self.lock:
            if not self._waiting:
                threading.Thread(target=self._wait, name="ucmd-shrink", daemon=True).start()
                self._waiting = True
            return self._arena.plan.size - self.size

    def _wait(self) -> None:
        self._release_within(float("inf"))
        log.info("DRAM has %s now", format_size(self.size))

    def _release_within(self, seconds: float) -> bool:
        deadline, pause = time.monotonic() + seconds, _FIRST_RETRY_SECONDS
        while True:
            with self.lock:
                if self._release():
                    self._waiting = False
                    return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def _release(self) -> bool:
        arena = self._arena
        if self.size == arena.plan.size:
            return True
        if self._rings.relocate(arena.mapping):
            return False
        arena.record_size(self.size)
        self._announce()  # Before the pages go, so that no GPU is told to use them again.
        arena.release_tail()
        self._on_resized()
        return True

    def _announce(self) -> None:
        self._rings.announce_arena(self._arena.plan.pages, self._arena.epoch)
