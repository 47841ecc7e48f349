"""Why a client served a miss that the cache might have had: logged once, counted always."""

import logging
import threading
from collections import Counter
from enum import IntEnum

log = logging.getLogger("ucmd")


class Fault(IntEnum):
    """Mirrors `Fault` in csrc/client/channel.h."""

    DETACHED = 1
    TIMEOUT = 2
    COPY = 3


class FaultLog:
    def __init__(self) -> None:
        self.socket = ""
        self._lock = threading.RLock()  # A signal handler may close the client.
        self._counts: Counter[str] = Counter()
        self._logged: set[Fault] = set()

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def note(self, fault: Fault, detail: str = "") -> None:
        with self._lock:
            self._counts[fault.name.lower()] += 1
            if fault in self._logged:
                return
            self._logged.add(fault)
        if fault is Fault.DETACHED:
            reason = detail or f"lost the ucmd daemon at {self.socket}"
            log.warning("%s; serving misses, and reconnecting in the background", reason)
        elif fault is Fault.TIMEOUT:
            log.warning("the ucmd daemon at %s is slow to answer; serving misses", self.socket)
        else:
            log.warning("a ucmd transfer was cut short: %s", detail)

    def attached(self, socket: str) -> None:
        """A fault after this is news again."""
        with self._lock:
            self.socket = socket
            self._logged.clear()
