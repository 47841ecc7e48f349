"""The threads and connections behind a client. They belong to one process."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ucmd.ipc.client.open_namespaces import OpenNamespaces
from ucmd.ipc.copy.queues import DeviceQueues, host_queues
from ucmd.ipc.faults import FaultLog, log
from ucmd.ipc.wire.link import Link

if TYPE_CHECKING:
    from ucmd.ipc.copy.cuda.access import GpuAccess


class Runtime:
    def __init__(
        self,
        candidates: Sequence[Path],
        required: bool,
        timeout: float,
        threads: int | None,
        namespaces: OpenNamespaces,
        identity: Mapping[str, str],
    ) -> None:
        self.faults = FaultLog()
        self.closed = False
        self.gpu_access: GpuAccess | None = None
        self._threads = threads
        self._devices: dict[str, DeviceQueues] = {}
        self._lock = threading.RLock()  # A signal handler may close the client.
        self.link = Link(
            candidates, timeout, required, self.faults, namespaces, self._reap, identity
        )

    def queues(self, device: str) -> DeviceQueues | None:
        """The device's queues, made at first use. None once the client is closed."""
        if self.closed:
            return None
        if queues := self._devices.get(device):
            return queues
        with self._lock:
            if device not in self._devices and not self.closed:
                self._devices[device] = self._make_queues(device)
            return self._devices.get(device)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for queues in self._devices.values():
                queues.drain()
            self.link.close()
            for queues in self._devices.values():
                queues.close()
            self._devices.clear()

    def abandon(self) -> None:
        """In a forked child, which has none of the threads: no destructor may wait for them."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.link.abandon()

    def _make_queues(self, device: str) -> DeviceQueues:
        if device == "cpu":
            return host_queues(self._threads, self.faults)
        from ucmd.ipc.copy.torch_queues import TorchQueues, is_rocm

        if is_rocm() or not device.startswith("cuda"):
            reason = "ucmd's copier and pools are for NVIDIA GPUs only"
        else:
            try:
                return self._cuda_queues(device)
            except ImportError:
                reason = "install ucmd's `cuda` extra"
            except (RuntimeError, OSError) as error:
                reason = str(error)
        log.warning("%s uses plain torch copies, which are slower: %s", device, reason)
        return TorchQueues(device, self.faults)

    def _cuda_queues(self, device: str) -> DeviceQueues:
        from ucmd.ipc.copy.cuda.access import GpuAccess
        from ucmd.ipc.copy.cuda.queues import CudaQueues

        if self.gpu_access is None:
            self.gpu_access = GpuAccess()
            self.link.subscribe(self.gpu_access)
        return CudaQueues(device, self.faults, self.gpu_access)

    def _reap(self) -> None:
        for queues in list(self._devices.values()):
            queues.reap()
