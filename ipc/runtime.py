"""The threads and connections behind a client. They belong to one process."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ucmd.ipc.faults import FaultLog, log
from ucmd.ipc.link import Link
from ucmd.ipc.mover import Mover, host_mover
from ucmd.ipc.open_namespaces import OpenNamespaces

if TYPE_CHECKING:
    from ucmd.ipc.cuda.access import GpuAccess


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
        self._movers: dict[str, Mover] = {}
        self._lock = threading.RLock()  # A signal handler may close the client.
        self.link = Link(
            candidates, timeout, required, self.faults, namespaces, self._reap, identity
        )

    def mover(self, device: str) -> Mover | None:
        """The device's mover, made at first use. None once the client is closed."""
        if self.closed:
            return None
        if mover := self._movers.get(device):
            return mover
        with self._lock:
            if device not in self._movers and not self.closed:
                self._movers[device] = self._make_mover(device)
            return self._movers.get(device)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for mover in self._movers.values():
                mover.drain()
            self.link.close()
            for mover in self._movers.values():
                mover.close()
            self._movers.clear()

    def abandon(self) -> None:
        """In a forked child, which has none of the threads: no destructor may wait for them."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.link.abandon()

    def _make_mover(self, device: str) -> Mover:
        if device == "cpu":
            return host_mover(self._threads, self.faults)
        from ucmd.ipc.torch_mover import TorchMover, is_rocm

        if is_rocm() or not device.startswith("cuda"):
            reason = "ucmd's copier and pools are for NVIDIA GPUs only"
        else:
            try:
                return self._cuda_mover(device)
            except ImportError:
                reason = "install ucmd's `cuda` extra"
            except (RuntimeError, OSError) as error:
                reason = str(error)
        log.warning("%s uses plain torch copies, which are slower: %s", device, reason)
        return TorchMover(device, self.faults)

    def _cuda_mover(self, device: str) -> Mover:
        from ucmd.ipc.cuda.access import GpuAccess
        from ucmd.ipc.cuda.mover import CudaMover

        if self.gpu_access is None:
            self.gpu_access = GpuAccess()
            self.link.subscribe(self.gpu_access)
        return CudaMover(device, self.faults, self.gpu_access)

    def _reap(self) -> None:
        for mover in list(self._movers.values()):
            mover.reap()
