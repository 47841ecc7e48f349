"""One device's two queues, for loads and for stores. The plain ones serve host memory."""

import os
from collections.abc import Sequence
from typing import Any

from ucmd import _native
from ucmd.ipc.client.layout import TensorGroup
from ucmd.ipc.client.transfer import Transfer, TransferQueue
from ucmd.ipc.faults import Fault, FaultLog

Groups = Sequence[TensorGroup | None]

_MAX_DEFAULT_THREADS = 8  # By then memory is the limit, and the engine needs its cores.


class DeviceQueues:
    def __init__(self, loader: _native.Copier, storer: _native.Copier, faults: FaultLog) -> None:
        self._faults = faults
        self._queues = TransferQueue(loader, self._on_fault), TransferQueue(storer, self._on_fault)

    def prepare(self, layouts: Sequence[_native.Layout | None]) -> None:
        """Does now what the first transfer of these layouts would otherwise wait for."""

    def submit(
        self,
        transfer: _native.Transfer,
        session: _native.Session,
        storing: bool,
        groups: Groups,
        stream: Any,
    ) -> Transfer:
        gate, keep_alive = self._gate(storing, groups, stream)
        return self._queues[storing].submit(transfer, session, gate, keep_alive)

    def reap(self) -> None:
        for queue in self._queues:
            queue.reap()

    def drain(self) -> None:
        """Finishes the transfers that have been submitted, and takes no more."""
        for queue in self._queues:
            queue.close()

    def close(self) -> None:
        """Frees what the device holds, once the client has detached."""

    def _gate(self, storing: bool, groups: Groups, stream: Any) -> tuple[int, object]:
        """What the transfer must wait for, and what must live until it ends."""
        return 0, groups

    def _on_fault(self, fault: Fault, detail: str) -> None:
        self._faults.note(fault, detail)


def host_queues(threads: int | None, faults: FaultLog) -> DeviceQueues:
    threads = threads or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_THREADS)
    best = _native.instruction_sets()[0]
    return DeviceQueues(
        _native.cpu_copier(threads, best), _native.cpu_copier(threads, best), faults
    )
