"""The processes that the daemon turns away. They retry, so each is logged only once."""

import contextlib
import logging
import socket
import threading
import time
from typing import Any, NamedTuple

import psutil

from ucmd.daemon.attachments import Peer
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control

log = logging.getLogger("ucmd")

_MOST_REMEMBERED = 1024
_REMEMBERED_SECONDS = 60.0  # After the last try. A client that waits tries more often.


class _LastTry(NamedTuple):
    time: float
    name: str


class Refusals:
    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._tries: dict[tuple[Peer, str], _LastTry] = {}  # The oldest first.
        self._engines: set[tuple[Peer, str]] = set()

    def refuse(self, connection: socket.socket, reason: str, engine: bool = False) -> None:
        """`engine` says that the process asked to attach."""
        with connection, contextlib.suppress(OSError):
            peer = Peer.of(connection)
            name, now = peer.process_name(), time.monotonic()
            with self._mutex:
                self._forget(now)
                known = self._tries.pop((peer, reason), None)
                self._tries[peer, reason] = _LastTry(now, name)
                if engine:
                    self._engines.add((peer, reason))
            if not known:
                log.warning("refused pid %d: %s", peer.pid, printable(reason))
            control.send(connection, {"error": reason})

    def describe(self) -> list[dict[str, Any]]:
        """The engines that are still trying."""
        with self._mutex:
            self._forget(time.monotonic())
            return [
                {**peer._asdict(), "name": last.name, "reason": reason}
                for (peer, reason), last in self._tries.items()
                if (peer, reason) in self._engines and (not peer.pid or psutil.pid_exists(peer.pid))
            ]

    def _forget(self, now: float) -> None:
        for key, last in list(self._tries.items()):
            if len(self._tries) < _MOST_REMEMBERED and now - last.time < _REMEMBERED_SECONDS:
                return
            del self._tries[key]
            self._engines.discard(key)
