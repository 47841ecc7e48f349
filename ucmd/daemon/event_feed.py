"""Tells engines that publish KV events which blocks have moved, and where they are now.

The daemon knows no tokens, which routers need. So it also carries each engine's descriptions of
its blocks to the others of the same family of namespaces, unread, and keeps none.
"""

import socket
import threading
from collections import deque
from dataclasses import dataclass, field

from ucmd import _native
from ucmd.ipc.client.keys import KEY_BYTES
from ucmd.ipc.wire import control

_MOST_WATCHERS = 256
_MOST_QUEUED_MESSAGES = 64  # For each watcher. Descriptions come round again.


@dataclass(eq=False)
class _Watcher:
    namespace: bytes
    inbox: deque[bytes] = field(default_factory=lambda: deque(maxlen=_MOST_QUEUED_MESSAGES))


class EventFeed:
    def __init__(self, rings: _native.RingServer) -> None:
        self._rings = rings
        self._lock = threading.Lock()
        self._watchers: set[_Watcher] = set()

    def serve(self, connection: socket.socket, request: control.Message) -> None:
        """Answers one question after another, until the engine hangs up."""
        watcher = _Watcher(_bytes_in(request, "namespace", KEY_BYTES))
        if len(watcher.namespace) != KEY_BYTES:
            raise control.MalformedMessage("events are for one namespace")
        with self._lock:
            if len(self._watchers) == _MOST_WATCHERS:
                raise BlockingIOError(f"{_MOST_WATCHERS} engines publish events already")
            self._watchers.add(watcher)
        number = self._rings.watch(watcher.namespace)
        try:
            connection.settimeout(None)  # An engine that is stopped may go on.
            control.send(connection, {})
            while True:
                question = control.receive(connection, control.MAX_REQUEST_BYTES)
                keys = _bytes_in(question, "keys", KEY_BYTES)
                answer = {
                    "changed": self._rings.changed_blocks(number),
                    "tiers": self._rings.tiers_of(watcher.namespace, keys),
                    "described": self._exchange(watcher, _bytes_in(question, "described", 1)),
                }
                control.send(connection, answer)
        finally:
            self._rings.unwatch(number)
            with self._lock:
                self._watchers.remove(watcher)

    def _exchange(self, watcher: _Watcher, described: bytes) -> list[bytes]:
        with self._lock:
            for other in self._watchers if described else ():
                if other is not watcher and other.namespace == watcher.namespace:
                    other.inbox.append(described)
            received = list(watcher.inbox)
            watcher.inbox.clear()
        return received


def _bytes_in(message: control.Message, name: str, unit: int) -> bytes:
    value = message.get(name)
    if not isinstance(value, bytes) or len(value) % unit:
        raise control.MalformedMessage(f"{name} must be bytes, in units of {unit}")
    return value
