"""Opens an attachment's memory to this process's GPUs, in the background."""

import contextlib
import threading
import time

from ucmd import _native
from ucmd.ipc import control
from ucmd.ipc.attachment import Attachment
from ucmd.ipc.cuda import pools
from ucmd.ipc.cuda.driver import CudaError, Device, cu, register_host_memory
from ucmd.ipc.cuda.self_test import SelfTest
from ucmd.ipc.faults import log
from ucmd.ipc.text import format_size

_ANSWER_SECONDS = 2.0
_PAUSE_SECONDS = 0.002  # Registering holds locks of the driver, which others get in between.


class GpuAccess:
    """A listener of the link. It gives each attachment a thread that serves all our devices."""

    def __init__(self) -> None:
        self.tests: list[SelfTest] = []
        self.may_register = True
        self.current: _Worker | None = None

    def add_device(self, test: SelfTest, may_register: bool) -> None:
        """Returns once the device has its pools, or has waited long enough."""
        self.may_register &= may_register
        self.tests.append(test)
        if worker := self.current:
            worker.refresh().wait(_ANSWER_SECONDS)

    def __call__(self, attachment: Attachment) -> None:
        if self.current is None or self.current.attachment is not attachment:
            self.current = _Worker(self, attachment)
            attachment.cleanups.callback(self.current.close)
        self.current.refresh()


class _Worker:
    def __init__(self, access: GpuAccess, attachment: Attachment) -> None:
        self.attachment = attachment
        self.registration_over = threading.Event()
        self._access = access
        self._changed = threading.Condition()
        self._requests: list[threading.Event] = []
        self._closing = False
        self._registered: list[tuple[Device, int]] = []
        self._pools: dict[tuple[int, int], pools.MappedPool | None] = {}  # None: unusable.
        self._thread = threading.Thread(target=self._run, name="ucmd-cuda", daemon=True)
        self._thread.start()

    def refresh(self) -> threading.Event:
        """Has the pools looked at again. The event is set once they have been."""
        done = threading.Event()
        with self._changed:
            if self._closing:
                done.set()
            self._requests.append(done)
            self._changed.notify()
        return done

    def close(self) -> None:
        """Runs after the attachment's last copy."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        for pool in filter(None, self._pools.values()):
            pool.unmap()
        for device, address in self._registered:
            with contextlib.suppress(CudaError), device.current():
                cu.cuMemHostUnregister(address)

    def _run(self) -> None:
        announced = warned = False
        while True:
            with self._changed:
                registering = announced and not self.registration_over.is_set()
                if not (self._closing or self._requests):
                    self._changed.wait(_PAUSE_SECONDS if registering else None)
                if self._closing:
                    return
                requests, self._requests = self._requests, []
            if requests and self._access.tests:
                try:
                    self._refresh_pools()
                    announced = True
                except OSError as error:
                    if not warned:
                        log.info("the GPU's set-up waits for the daemon: %s", error)
                    warned = True
                    time.sleep(_PAUSE_SECONDS * 100)
                    self.refresh()
            elif registering:
                self._register_next_part()
            for done in requests:
                done.set()

    def _refresh_pools(self) -> None:
        """This also tells the daemon that a GPU may copy, which must come before any does."""
        descriptors: list[int] = []
        try:
            with control.connect([self.attachment.path], _ANSWER_SECONDS) as connection:
                offer = control.call(connection, "gpu", descriptors, token=self.attachment.token)
            earlier, self._pools = self._pools, {}
            for test in list(self._access.tests):
                for pool, descriptor in zip(offer["pools"], descriptors, strict=False):
                    key = (test.device.ordinal, pool["place"])
                    known = key in earlier
                    self._pools[key] = (
                        earlier.pop(key) if known else self._map(test, pool, descriptor)
                    )
        finally:
            control.close_all(descriptors)
        self.attachment.session.set_pools([pool.route for pool in self._pools.values() if pool])
        for gone in filter(None, earlier.values()):
            gone.unmap()

    def _map(
        self, test: SelfTest, pool: control.Message, descriptor: int
    ) -> pools.MappedPool | None:
        ordinal = test.device.ordinal
        try:
            if pools.can_reach(test.device, pool["uuid"]):
                mapped = pools.map_pool(test, pool, descriptor, self.attachment.id)
                log.info("cuda:%d uses the pool on GPU %s", ordinal, pool["gpu"])
                return mapped
            log.info("cuda:%d cannot reach the pool on GPU %s", ordinal, pool["gpu"])
        except RuntimeError as error:
            log.warning("cuda:%d does without the pool on GPU %s: %s", ordinal, pool["gpu"], error)
        return None

    def _register_next_part(self) -> None:
        arena, device = self.attachment.arena, self._access.tests[0].device
        offset = len(self._registered) * _native.REGISTRATION_BYTES
        size = min(_native.REGISTRATION_BYTES, arena.size - offset)
        if size <= 0 or not self._access.may_register:
            log.info("registered %s of the arena with CUDA", format_size(min(offset, arena.size)))
            self.registration_over.set()
            return
        try:
            with device.current():
                register_host_memory(arena.address + offset, size)
        except CudaError as error:
            log.warning(
                "only %s of the arena could be registered with CUDA (%s); "
                "the rest goes through a bounce buffer, which is slower",
                format_size(offset),
                error,
            )
            self.registration_over.set()
            return
        self._registered.append((device, arena.address + offset))
        self.attachment.session.set_registered(offset + size)
