"""One process's membership of one daemon: its socket, its rings, the arena and its lock."""

import contextlib
import fcntl
import os
import select
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from ucmd import _native
from ucmd.ipc.wire import control
from ucmd.ipc.wire.arena_mapping import ArenaKeeper

_HANDSHAKE_SECONDS = 2.0


class Attachment:
    """The daemon keeps this process's pages for as long as the lock is held.

    So `close` lets go of the lock last, after every copy has stopped. The lock's descriptor must
    never be duplicated or mapped: closing any copy would drop the lock. The arena's mapping
    belongs to `keeper`, and may outlive the lock, since nothing copies without a session.
    """

    def __init__(
        self,
        candidates: Sequence[Path],
        timeout: float,
        keeper: ArenaKeeper | None = None,
        identity: Mapping[str, str] | None = None,
    ) -> None:
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as borrowed:
            connection = control.connect(candidates, max(timeout, _HANDSHAKE_SECONDS))
            self._socket = undo.enter_context(connection)
            self.path = connection.path
            descriptors: list[int] = []
            borrowed.callback(control.close_all, descriptors)
            offer = control.call(connection, "attach", descriptors, features=control.FEATURES)
            self.features = control.common_features(offer)
            if len(descriptors) < 4:
                raise control.DaemonUnavailable("this process has run out of file descriptors")
            lock = descriptors.pop(3)
            undo.callback(os.close, lock)
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

            arena, rings, doorbell = descriptors[:3]
            keeper = keeper or ArenaKeeper()
            self.arena = keeper.take(
                offer["arena_id"], arena, offer["arena_bytes"], offer["most_arena_bytes"]
            )
            self.session = _native.Session(
                self.arena, offer["page_bytes"], rings, doorbell, timeout
            )
            welcome = control.call(connection, "locked", identity=identity)
            self.id: int = welcome["id"]
            self.token: bytes = welcome["token"]  # Names the attachment on other connections.
            self._epoch = self.session.arena()[1]
            # What is pushed here is undone after the last copy, and before the lock is let go.
            self.cleanups = undo.pop_all()

    def next_notice(self, seconds: float) -> control.Message | None:
        """Waits for a message from the daemon, and raises OSError once the attachment is lost.

        Until the arena is populated, the wait is spent on that: first touch is 5 times slower.
        """
        size, epoch = self.session.arena()
        if size > self.arena.size:
            raise control.DaemonUnavailable("DRAM has grown past what this process has mapped")
        if epoch != self._epoch:  # The daemon's notice only wakes this thread.
            self._epoch = epoch
            return {"notice": "arena"}
        if self.arena.populate_more(size):
            seconds = 0
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        if poll.poll(1000 * seconds):
            notice = control.receive(self._socket)
            if "error" in notice:
                raise control.DaemonUnavailable(
                    f"the ucmd daemon at {self.path} dropped this client: {notice['error']}"
                )
            if notice.get("notice") == "pools":  # A later daemon may have other notices.
                return notice
        if self.session.hung_up():
            raise ConnectionResetError
        return None

    def interrupt(self) -> None:
        """Makes `next_notice` raise, from any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def abandon(self) -> None:
        """In a forked child: leaves the parent's attachment as it is."""
        self._socket.close()

    def close(self) -> None:
        self.session.close()
        self.cleanups.close()
