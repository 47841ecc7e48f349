"""Carries out one GPU's transfers with the native copier, and with torch if that fails."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from ucmd import _native
from ucmd.ipc.client.transfer import Transfer
from ucmd.ipc.copy.cuda.access import GpuAccess
from ucmd.ipc.copy.cuda.copiers import Copiers
from ucmd.ipc.copy.cuda.driver import Device
from ucmd.ipc.copy.cuda.paths import PathChooser
from ucmd.ipc.copy.cuda.self_test import SelfTest
from ucmd.ipc.copy.queues import DeviceQueues, Groups
from ucmd.ipc.copy.torch_queues import TorchQueues, engine_stream
from ucmd.ipc.faults import Fault, FaultLog, log

START_SECONDS = 10.0  # How long an engine's start waits for the arena to be registered.


class CudaQueues(DeviceQueues):
    def __init__(self, device: str, faults: FaultLog, access: GpuAccess) -> None:
        self._torch_device = torch.device(device)
        self._device = Device(self._torch_device.index)
        try:
            with self._device.current():
                maker = Copiers(self._device)
                test = SelfTest(maker)
                paths = test.working_paths()
                self.chooser = PathChooser(maker, paths)
                self._copiers = [maker.for_queue(self.chooser.default) for _ in range(2)]
        except BaseException:
            self._device.close()
            raise
        super().__init__(self._copiers[0], self._copiers[1], faults)
        self._queues[0].order_stream = self._order_stream
        self._access = access
        self._started = False
        self._failed = False
        self._fallback: TorchQueues | None = None
        self._lock = threading.RLock()  # A signal handler may close the client.
        self._falling_back = threading.Lock()
        access.add_device(test, bool(paths))

    def prepare(self, layouts: Sequence[_native.Layout | None]) -> None:
        started, self._started = self._started, True
        if not started and (registration := self._access.registration):
            registration.hurry(START_SECONDS)
        with self._lock:
            for layout in filter(None, layouts):
                if not self._failed:
                    chosen = self.chooser.choose(layout)
                    for copier, paths in zip(self._copiers, chosen, strict=False):
                        _native.cuda_set_paths(copier, layout, paths)

    def submit(
        self,
        transfer: _native.Transfer,
        session: _native.Session,
        storing: bool,
        groups: Groups,
        stream: Any,
    ) -> Transfer:
        if not self._failed:
            try:
                return super().submit(transfer, session, storing, groups, stream)
            except RuntimeError as error:
                self._on_fault(Fault.COPY, str(error))
        with self._falling_back:
            self._fallback = self._fallback or TorchQueues(str(self._torch_device), self._faults)
        return self._fallback.submit(transfer, session, storing, groups, stream)

    def reap(self) -> None:
        super().reap()
        if self._fallback:
            self._fallback.reap()

    def drain(self) -> None:
        super().drain()
        if self._fallback:
            self._fallback.drain()

    def close(self) -> None:
        with self._lock:
            self._failed = True
            self._copiers.clear()
            self._device.close()

    def _gate(self, storing: bool, groups: Groups, stream: Any) -> tuple[int, object]:
        handle = engine_stream(self._torch_device, stream).cuda_stream
        return _native.cuda_gate(self._copiers[storing], handle), groups

    def _order_stream(self, transfer: _native.Transfer, layers: int, stream: Any) -> None:
        handle = engine_stream(self._torch_device, stream).cuda_stream
        for copier in self._copiers[:1]:  # Once it is closed, every transfer has ended.
            _native.cuda_follow_layers(copier, transfer, layers, handle)

    def _on_fault(self, fault: Fault, detail: str) -> None:
        super()._on_fault(fault, detail)
        if fault is Fault.COPY and not self._failed:
            self._failed = True
            log.warning("%s uses plain torch copies from now on", self._torch_device)
