"""The clients that are attached, and the end of their ownership of pages."""

import contextlib
import fcntl
import logging
import os
import secrets
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from ucmd import _native
from ucmd.backends.arena import Arena
from ucmd.backends.segments import sealed_memfd
from ucmd.ipc import control
from ucmd.ipc.text import printable

log = logging.getLogger("ucmd")

_CREDENTIALS = struct.Struct("iII")
_FLOCK = struct.Struct("hhqqi4x")
# A killed client's lock drops before its GPU has finished the copies that it had queued.
_GPU_GRACE_SECONDS = 2.0


class Peer(NamedTuple):
    pid: int  # 0 if it is in a PID namespace that we cannot see into.
    uid: int

    @classmethod
    def of(cls, connection: socket.socket) -> "Peer":
        raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return cls(*_CREDENTIALS.unpack(raw)[:2])

    def process_name(self) -> str:
        try:
            return str(psutil.Process(self.pid).name())
        except psutil.Error:
            return ""


@dataclass
class Attached:
    id: int
    peer: Peer
    name: str
    lock: int
    connection: socket.socket | None  # None once it has hung up.
    since: float = field(default_factory=time.monotonic)
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    uses_gpu: bool = False
    unlocked_at: float | None = None

    def __str__(self) -> str:
        return f"client {self.id} ({printable(self.name)}, pid {self.peer.pid})"


class Attachments:
    """An attachment ends when its client's lock drops, and at no other sign.

    A hang-up proves nothing: a live process can close its socket in mid-copy, and a forked child
    keeps a dead parent's socket open.
    """

    def __init__(self, rings: _native.RingServer, arena: Arena) -> None:
        self._rings = rings
        self._arena = arena
        self._mutex = threading.Lock()
        self._by_id: dict[int, Attached] = {}

    def snapshot(self) -> list[Attached]:
        with self._mutex:
            return list(self._by_id.values())

    def admit(self, connection: socket.socket, peer: Peer) -> Attached:
        """Hands a client its descriptors, and serves its rings once it has taken its lock."""
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as undo:
            rings = sealed_memfd("ucmd-rings", _native.RINGS_BYTES)
            ours.callback(os.close, rings)
            doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            ours.callback(os.close, doorbell)
            lock = os.memfd_create("ucmd-lock")
            undo.callback(os.close, lock)
            plan = self._arena.plan
            offer = {
                "arena_id": self._arena.id,
                "arena_bytes": plan.size,
                "page_bytes": plan.page_bytes,
            }
            control.send(connection, offer, [self._arena.descriptor, rings, doorbell, lock])
            answer = control.receive(connection, control.MAX_REQUEST_BYTES)
            if answer.get("op") != "locked" or not _is_locked(lock):
                raise control.MalformedMessage("the client did not take its lock")
            name = peer.process_name()
            with self._mutex:
                attached = Attached(
                    self._rings.attach(rings, doorbell), peer, name, lock, connection
                )
                self._by_id[attached.id] = attached
            undo.pop_all()
        log.info("%s attached", attached)
        return attached

    def hang_up(self, attached: Attached, reason: str | None = None) -> None:
        """Stops serving a client. Its pages stay its own until `reap` finds its lock gone."""
        with self._mutex:
            connection, attached.connection = attached.connection, None
            if connection is None:
                return
            with contextlib.suppress(OSError):
                if reason:
                    log.warning("dropped %s: %s", attached, printable(reason))
                    control.send(connection, {"error": reason})
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            self._rings.hang_up(attached.id)

    def mark_gpu_user(self, token: object) -> None:
        for attached in self.snapshot():
            if attached.token == token:
                attached.uses_gpu = True
                return
        raise control.MalformedMessage("no such attachment")

    def notify_gpu_users(self) -> None:
        """Tells them that the pools have changed."""
        with self._mutex:
            for attached in self._by_id.values():
                if attached.uses_gpu and attached.connection:
                    with contextlib.suppress(OSError):
                        control.send(attached.connection, {"notice": "pools"})

    def reap(self) -> None:
        faults = dict(self._rings.take_faults())
        for attached in self.snapshot():
            if attached.id in faults:
                self.hang_up(attached, faults[attached.id])
            self.end_if_unlocked(attached)

    def end_if_unlocked(self, attached: Attached) -> None:
        with self._mutex:
            if attached.id not in self._by_id or _is_locked(attached.lock):
                return
            attached.unlocked_at = attached.unlocked_at or time.monotonic()
            in_grace = time.monotonic() - attached.unlocked_at < _GPU_GRACE_SECONDS
        self.hang_up(attached)
        with self._mutex:
            if attached.id not in self._by_id:
                return
            has_grants = self._rings.hang_up(attached.id)
            if not (attached.uses_gpu and has_grants and in_grace):
                del self._by_id[attached.id]
                self._rings.detach(attached.id)
                os.close(attached.lock)
                log.info("%s detached", attached)


def _is_locked(descriptor: int) -> bool:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    kind: int = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, query))[0]
    return kind != fcntl.F_UNLCK
