"""Streams the ring thread's notes of requests to `ucmctl trace`."""

import select
import socket
import threading

from ucmd import _native
from ucmd.ipc.wire import control

_BATCH_MILLISECONDS = 100


class TraceFeed:
    def __init__(self, rings: _native.RingServer) -> None:
        self._rings = rings
        self._in_use = threading.Lock()

    def serve(self, connection: socket.socket) -> None:
        """Sends a batch at a time until the reader shuts its side, and then a last one."""
        if not self._in_use.acquire(blocking=False):
            raise BlockingIOError("another trace is being recorded")
        try:
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            recording = True
            while True:
                notes, dropped = self._rings.drain_recorder(recording)
                control.send(
                    connection, {"notes": notes, "dropped": dropped, "last": not recording}
                )
                if not recording:
                    return
                recording = not poll.poll(_BATCH_MILLISECONDS)
        finally:
            self._rings.drain_recorder(False)
            self._in_use.release()
