"""Loads and stores that are under way."""

import itertools
import math
import operator
import os
import time
from collections.abc import Callable
from typing import Any

from ucmd import _native
from ucmd.ipc.faults import Fault

_WAIT_SLICE_SECONDS = 0.1  # So that Ctrl-C gets through.

# Makes a stream wait for so many leading layers of a load.
OrderStream = Callable[[_native.Transfer, int, Any], None]


class Transfer:
    """A load or a store. Its blocks of the tensors are in use until it is done, and never after."""

    def __init__(self, native: _native.Transfer, queue: "TransferQueue | None") -> None:
        self._native = native
        self._queue = queue

    def done(self) -> bool:
        return self._native.done() or self._inherited()

    def cancel(self) -> None:
        """Starts no more copies, and waits no longer for the daemon.

        Copies under way go on, so `wait` before reusing the blocks. Its count may leave them out.
        """
        self._native.cancel()

    def wait(self, timeout: float | None = None) -> int:
        """Returns how many leading blocks are in place.

        Raises TimeoutError if the transfer is still going on after `timeout` seconds.
        """
        if self._inherited():
            return 0
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._native.wait(min(deadline - time.monotonic(), _WAIT_SLICE_SECONDS)):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the transfer is still using the tensors after {timeout} s")
        if self._queue:
            self._queue.reap()
        return self._native.count()

    def wait_granted(self, timeout: float | None = None) -> bool:
        """Waits until it is known whether a load goes layer by layer, and so cannot fail."""
        return self._wait_layers(0, timeout)

    def wait_layer(self, index: int, timeout: float | None = None, *, stream: Any = None) -> int:
        """Returns how many leading blocks have this layer, and all before it, in place.

        For an ordinary load it is `wait`. For a layer-wise one on a GPU, it returns once the copies
        are queued, and makes `stream`, by default the current one, wait for them.
        """
        if operator.index(index) < 0:
            raise ValueError(f"layers are numbered from 0, so there is no layer {index}")
        layers = min(int(index) + 1, _native.MAX_LAYERS)
        started = time.monotonic()
        if not self._wait_layers(layers, timeout):
            return self.wait(timeout and timeout - (time.monotonic() - started))
        if self._queue and self._queue.order_stream:
            self._queue.order_stream(self._native, layers, stream)
        return self._native.count()

    @property
    def added(self) -> int:
        """How many blocks a store has added so far, in all its groups. The cache had the rest."""
        return self._native.added()

    def _wait_layers(self, layers: int, timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._inherited():
            seconds = min(deadline - time.monotonic(), _WAIT_SLICE_SECONDS)
            if (ready := self._native.wait_layers(layers, seconds)) is not None:
                return ready
            if time.monotonic() >= deadline:
                raise TimeoutError(f"the load has not got that far after {timeout} s")
        return False

    def _inherited(self) -> bool:
        return self._queue is not None and self._queue.pid != os.getpid()


class TransferQueue:
    """A native queue, and the tensors that its unfinished transfers need kept alive."""

    def __init__(self, copier: _native.Copier, on_fault: Callable[[Fault, str], None]) -> None:
        self.pid = os.getpid()
        self.order_stream: OrderStream | None = None
        self._native = _native.TransferQueue(copier)
        self._on_fault = on_fault
        self._tickets = itertools.count()
        self._kept_alive: dict[int, object] = {}

    def submit(
        self, transfer: _native.Transfer, session: _native.Session, gate: int, keep_alive: object
    ) -> Transfer:
        self.reap()
        ticket = next(self._tickets)
        try:
            self._kept_alive[ticket] = keep_alive
            self._native.submit(transfer, session, gate, ticket)
            return Transfer(transfer, self)
        except BaseException:  # After Ctrl-C here, the caller would have nothing to wait on.
            transfer.cancel()
            transfer.wait(math.inf)
            raise

    def reap(self) -> None:
        for ticket, fault, detail in self._native.take_ended():
            del self._kept_alive[ticket]
            if fault:
                self._on_fault(Fault(fault), detail)

    def close(self) -> None:
        self._native.close()
        self.reap()
