"""The clients that are attached, and the end of their ownership of pages."""

import contextlib
import logging
import os
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from ucmd import _native
from ucmd.backends.memory.arena import Arena
from ucmd.daemon.client_locks import OWNER_BITS, ClientLock, EarlierClients
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control
from ucmd.ipc.wire.identity import PROBE, display_name, read_identity

log = logging.getLogger("ucmd")

_CREDENTIALS = struct.Struct("iII")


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
    identity: dict[str, str]
    lock: ClientLock
    connection: socket.socket | None  # None once it has hung up.
    welcomed: bool = False  # A notice before that would be taken for its welcome.
    since: float = field(default_factory=time.monotonic)
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))

    @property
    def name(self) -> str:
        return display_name(self.identity)

    def __str__(self) -> str:
        return f"client {self.id} ({printable(self.name)}, pid {self.peer.pid})"


class Attachments:
    """An attachment ends when its client's lock drops, and at no other sign.

    A hang-up proves nothing: a live process can close its socket in mid-copy, and a forked child
    keeps a dead parent's socket open.
    """

    def __init__(
        self,
        rings: _native.RingServer,
        arena: Arena,
        lock_prefix: Path | None,
        earlier: EarlierClients,
    ) -> None:
        self._lock_prefix = lock_prefix
        self._earlier = earlier
        self._closed = False
        self._rings = rings
        self._arena = arena
        self._mutex = threading.Lock()
        self._by_id: dict[int, Attached] = {}
        self._locks: list[ClientLock] = []

    def snapshot(self) -> list[Attached]:
        with self._mutex:
            return list(self._by_id.values())

    def new_lock(self) -> ClientLock:
        """For a client or a worker. Its owner bit is one of those that are used least."""
        with self._mutex:
            self._locks = [lock for lock in self._locks if not lock.removed]
            taken = [lock.bit for lock in self._locks]
            lock = ClientLock.create(self._lock_prefix, min(range(OWNER_BITS), key=taken.count))
            self._locks.append(lock)
        return lock

    def admit(self, connection: socket.socket, peer: Peer, features: list[str]) -> Attached:
        """Hands a client its descriptors, and serves its rings once it has taken its lock."""
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as undo:
            rings = _native.create_sealed_memfd("ucmd-rings", _native.RINGS_BYTES)
            ours.callback(os.close, rings)
            doorbell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            ours.callback(os.close, doorbell)
            lock = self.new_lock()
            undo.callback(lock.remove)
            plan = self._arena.plan
            offer = {
                "arena_id": self._arena.id,
                "arena_bytes": plan.size,
                "most_arena_bytes": self._arena.mapping.size,
                "page_bytes": plan.page_bytes,
                "features": features,
            }
            control.send(
                connection, offer, [self._arena.descriptor, rings, doorbell, lock.descriptor]
            )
            answer = control.receive(connection, control.MAX_REQUEST_BYTES)
            if answer.get("op") != "locked" or not lock.is_held():
                raise control.MalformedMessage("the client did not take its lock")
            identity = read_identity(answer.get("identity"))
            identity["process"] = identity["process"] or peer.process_name()
            counted = identity["role"] != PROBE
            with self._mutex:
                if self._closed:
                    raise ConnectionResetError
                number = self._rings.attach(rings, doorbell, 1 << lock.bit, counted)
                attached = Attached(number, peer, identity, lock, connection)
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

    def close(self) -> None:
        """Hangs up on everyone, so that they let go of the arena."""
        self._closed = True
        for attached in self.snapshot():
            self.hang_up(attached)

    def mark_gpu_user(self, token: object) -> None:
        with self._mutex:
            for attached in self._by_id.values():
                if attached.token == token:
                    return attached.lock.mark_gpu_user()
        raise control.MalformedMessage("no such attachment")

    def notify_gpu_users(self) -> None:
        """Tells them that the pools have changed."""
        self._notify("pools", lambda attached: attached.lock.uses_gpu)

    def notify_resized(self) -> None:
        self._notify("arena", lambda attached: True)

    def _notify(self, notice: str, is_for: Callable[[Attached], bool]) -> None:
        """A stopped client's socket may fill up, and then it has notices enough to read."""
        writable = select.poll()
        with self._mutex:
            connections = [
                a.connection
                for a in self._by_id.values()
                if a.connection and a.welcomed and is_for(a)
            ]
            for connection in connections:
                writable.register(connection, select.POLLOUT)
            ready = dict(writable.poll(0))
            for connection in connections:
                with contextlib.suppress(OSError):
                    if connection.fileno() in ready:
                        control.send(connection, {"notice": notice})

    def reap(self) -> None:
        if self._earlier.prune():
            self._rings.narrow_adoption(self._earlier.owners())
        faults = dict(self._rings.take_faults())
        for attached in self.snapshot():
            if attached.id in faults:
                self.hang_up(attached, faults[attached.id])
            self.end_if_unlocked(attached)

    def end_if_unlocked(self, attached: Attached) -> None:
        with self._mutex:
            if attached.id not in self._by_id or attached.lock.is_held():
                return
        self.hang_up(attached)
        with self._mutex:
            if attached.id not in self._by_id:
                return
            has_grants = self._rings.hang_up(attached.id)
            if not (has_grants and attached.lock.gpu_may_be_copying()):
                del self._by_id[attached.id]
                self._rings.detach(attached.id)
                attached.lock.remove()
                log.info("%s detached", attached)
