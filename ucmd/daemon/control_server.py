"""Serves the control socket, with a thread per connection. No block passes through here."""

import dataclasses
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ucmd.backends.memory.arena_plan import StartError
from ucmd.daemon.attachments import Attachments, Peer
from ucmd.daemon.event_feed import EventFeed
from ucmd.daemon.maintenance import Maintenance
from ucmd.daemon.pools import HbmPools
from ucmd.daemon.refusals import Refusals
from ucmd.daemon.reload import Reloader
from ucmd.daemon.report import Reporter
from ucmd.daemon.trace_feed import TraceFeed
from ucmd.ipc.wire import control

log = logging.getLogger("ucmd")

_MAX_CONNECTIONS = 4096
_REQUEST_SECONDS = 10.0
_REAP_SECONDS = 0.2


class ControlServer:
    def __init__(
        self,
        listener: socket.socket,
        shared: bool,
        attachments: Attachments,
        pools: HbmPools,
        reporter: Reporter,
        trace_feed: TraceFeed,
        event_feed: EventFeed,
        maintenance: Maintenance,
        reloader: Reloader,
        serve_pins: Callable[[control.Message], control.Message],
    ) -> None:
        """`shared` says that the socket's mode lets other users in on purpose."""
        self._listener = listener
        self._shared = shared
        self._attachments = attachments
        self._pools = pools
        self._reporter = reporter
        self._trace_feed = trace_feed
        self._event_feed = event_feed
        self._maintenance = maintenance
        self._reloader = reloader
        self._serve_pins = serve_pins
        self._refusals = Refusals()
        self._free_connections = threading.Semaphore(_MAX_CONNECTIONS)

    def serve_forever(self, on_tick: Callable[[], None]) -> NoReturn:
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        self._listener.setblocking(False)
        while True:
            if poll.poll(1000 * _REAP_SECONDS):
                self._accept()
            self._attachments.reap()
            on_tick()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            log.warning("cannot accept a connection: %s", error.strerror)
            time.sleep(_REAP_SECONDS)
            return
        connection.settimeout(_REQUEST_SECONDS)
        if not self._free_connections.acquire(blocking=False):
            self._refusals.refuse(connection, f"there are already {_MAX_CONNECTIONS} connections")
            return
        try:
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
        except RuntimeError:
            self._free_connections.release()
            self._refusals.refuse(connection, "the daemon is at its limit of threads")

    def _serve(self, connection: socket.socket) -> None:
        try:
            self._answer(connection)
        except (ConnectionResetError, BrokenPipeError):
            pass
        except OSError as error:
            self._refusals.refuse(connection, str(error))
        finally:
            connection.close()
            self._free_connections.release()

    def _answer(self, connection: socket.socket) -> None:
        peer = Peer.of(connection)
        if not self._shared and peer.uid not in (0, os.geteuid()):
            raise PermissionError(f"user {peer.uid} may not use this daemon; see socket_mode")
        request = control.receive(connection, control.MAX_REQUEST_BYTES)
        if reason := control.protocol_refusal(request):
            return self._refusals.refuse(connection, reason, engine=request.get("op") == "attach")
        match request.get("op"):
            case "ping":
                control.send(connection, self._reporter.identity())
            case "stats":
                refused = {"refused_clients": self._refusals.describe()}
                control.send(connection, self._reporter.stats() | refused)
            case "namespaces":
                spaces = self._reporter.namespaces(brief=bool(request.get("brief")))
                control.send(connection, {"namespaces": spaces})
            case "trace":
                self._trace_feed.serve(connection)
            case "events":
                self._event_feed.serve(connection, request)
            case "flush":
                self._maintenance.flush(connection)
            case "purge":
                self._maintenance.purge(connection, request)
            case "reload":
                control.send(connection, self._reload(connection, bool(request.get("dry_run"))))
            case "pins":
                control.send(connection, self._serve_pins(request))
            case "attach":
                self._keep_attached(connection, peer, control.common_features(request))
            case "gpu":
                self._attachments.mark_gpu_user(request.get("token"))
                with self._pools.offer() as (pools, descriptors):
                    control.send(connection, {"pools": pools}, descriptors)
            case unknown:
                raise control.MalformedMessage(f"unknown operation {unknown!r:.40}")

    def _reload(self, connection: socket.socket, dry_run: bool) -> control.Message:
        try:
            with self._maintenance.reporting(connection):
                return dataclasses.asdict(self._reloader.reload(dry_run))
        except StartError as error:
            return {"error": f"{error}. Nothing has changed."}

    def _keep_attached(self, connection: socket.socket, peer: Peer, features: list[str]) -> None:
        attached = self._attachments.admit(connection, peer, features)
        reason = None
        try:
            control.send(connection, {"id": attached.id, "token": attached.token})
            attached.welcomed = True
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            poll.poll()  # However long it idles.
            if connection.recv(1):
                reason = "it wrote to its socket after attaching"
        finally:
            self._attachments.hang_up(attached, reason)
            self._attachments.end_if_unlocked(attached)
