"""A thread that follows the daemon, and writes to the engine's own stream of KV events.

An engine publishes only as it steps, so an idle one could tell of no eviction and no purge.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ucmd import Namespace
from ucmd.engine_shims.common.events.view import Chain, Changes, View
from ucmd.ipc.client.keys import BlockHashes
from ucmd.ipc.client.namespace import family_digest
from ucmd.ipc.faults import log
from ucmd.ipc.wire import control

_IDLE_SECONDS, _BUSY_SECONDS = 0.1, 0.02
_PATIENCE_SECONDS = 5
_RETRY_SECONDS = 1
_ROUND_SECONDS = 60
_REPEATS_PER_SECOND = 1000
# Together they fit in one message.
_MOST_KEYS, _MOST_DESCRIBED_BYTES = 1024, 44 << 10


class Source(NamedTuple):
    """What an engine provides. The two functions are called in the publisher's thread."""

    classes: Any  # The module that has its events.
    mediums: Mapping[int, str]
    namespace: Callable[[], Namespace | None]
    new_chains: Callable[[], Iterable[Chain]]


class Publisher:
    def __init__(self, stream: Any, source: Source) -> None:
        """`stream` is the engine's `EventPublisher`."""
        self._source, self._view = source, View(source.mediums)
        self._publish, stream.publish = stream.publish, self._pass_on
        self._cleared, self._closed = threading.Event(), threading.Event()
        self._connection: control.Connection | None = None
        self._namespace: Namespace | None = None
        self._retry_at = 0.0
        self._ticked_at = self._round_at = time.monotonic()
        threading.Thread(target=self._run, name="ucmd-events", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _pass_on(self, batch: Any) -> None:
        """When the engine clears its own cache, routers forget every tier."""
        self._publish(batch)
        if any(type(event) is self._source.classes.AllBlocksCleared for event in batch.events):
            self._cleared.set()

    def _run(self) -> None:
        has_failed = False
        while not self._closed.wait(_BUSY_SECONDS if self._view.is_busy() else _IDLE_SECONDS):
            try:
                self._tick()
            except Exception:
                if not (has_failed or self._closed.is_set()):
                    log.exception("ucmd could not publish some KV events, and goes on")
                has_failed = True
        self._hang_up()

    def _tick(self) -> None:
        view, now = self._view, time.monotonic()
        for chain in self._source.new_chains():
            view.add(chain)
        if self._cleared.is_set():
            self._cleared.clear()
            view.doubt_all(repeat=True)
        if now > self._round_at + _ROUND_SECONDS:
            self._round_at = now
            view.begin_round()
        view.advance_round(round(_REPEATS_PER_SECOND * min(now - self._ticked_at, _IDLE_SECONDS)))
        self._ticked_at = now
        self._follow(self._source.namespace())
        keys, described = view.take_unsure(_MOST_KEYS), view.take_for_peers(_MOST_DESCRIBED_BYTES)
        self._tell(view.update(zip(keys, self._ask(keys, described), strict=False)))

    def _follow(self, namespace: Namespace | None) -> None:
        if namespace is not self._namespace:
            self._hang_up()
            self._namespace, self._retry_at = namespace, 0
        if self._connection or namespace is None or time.monotonic() < self._retry_at:
            return
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
            sockets = control.candidate_sockets(None)
            connection = undo.enter_context(control.connect(sockets, _PATIENCE_SECONDS))
            control.call(connection, "events", namespace=family_digest(namespace))
            undo.pop_all()
            self._connection = connection
            self._view.doubt_all()

    def _ask(self, keys: list[bytes], described: bytes) -> Iterable[int]:
        """With no daemon nothing hits, so every block is nowhere."""
        if self._connection is None:
            return itertools.repeat(0)
        try:
            answer = control.call(
                self._connection, "events", keys=b"".join(keys), described=described
            )
        except OSError:
            self._hang_up()
            return itertools.repeat(0)
        if answer["changed"] is None:
            self._view.doubt_all()
        else:
            self._view.doubt(BlockHashes(answer["changed"]))
        for each in answer["described"]:
            self._view.add_from_peer(each)
        return bytes(answer["tiers"])

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
            self._view.doubt_all()

    def _tell(self, changes: Changes) -> None:
        classes = self._source.classes
        events = [
            classes.BlockRemoved(block_hashes=hashes, medium=medium)
            for medium, hashes in changes.removed.items()
        ]
        known = set(classes.BlockStored.__struct_fields__)  # A peer may be of another release.
        events += [
            classes.BlockStored(
                **{name: run[name] for name in known & run.keys()} | {"medium": medium}
            )
            for medium, runs in changes.stored.items()
            for run in runs
        ]
        if events:
            self._publish(classes.KVEventBatch(ts=time.time(), events=events))
