"""Opens an attachment's memory to this process's GPUs, in the background."""

import threading
import time
from collections.abc import Callable

from ucmd.ipc.copy.cuda import pools
from ucmd.ipc.copy.cuda.driver import Device
from ucmd.ipc.copy.cuda.registration import Registration
from ucmd.ipc.copy.cuda.self_test import SelfTest
from ucmd.ipc.faults import log
from ucmd.ipc.wire import control
from ucmd.ipc.wire.attachment import Attachment

_ANSWER_SECONDS = 2.0
_RETRY_SECONDS = 0.2


class GpuAccess:
    """A listener of the link. It gives each attachment a thread that serves all our devices."""

    def __init__(self) -> None:
        self.tests: list[SelfTest] = []
        self.registration: Registration | None = None  # Of the latest arena.
        self._devices: list[Device] = []
        self._may_register = False
        self._worker: _Worker | None = None

    def add_device(self, test: SelfTest, may_register: bool) -> None:
        """Returns once the device has its pools, or has waited long enough."""
        self._devices.append(test.device)
        self._may_register |= may_register
        self.tests.append(test)
        if worker := self._worker:
            worker.refresh().wait(_ANSWER_SECONDS)

    def register(
        self, attachment: Attachment, end_copies: Callable[[], None]
    ) -> Registration | None:
        """Starts registering an arena that is new or resized. Only the worker's thread calls this.

        The driver keeps the pages that it has, even once the arena has given them up.
        """
        arena, (size, epoch) = attachment.arena, attachment.session.arena()
        old = self.registration if self.registration and self.registration.arena is arena else None
        if self._may_register and (old is None or old.epoch != epoch):
            if old:
                end_copies()
                arena.cleanups.close()
            self.registration = Registration(arena, size, epoch, self._devices)
            arena.cleanups.callback(self.registration.close)
        return self.registration

    def __call__(self, attachment: Attachment) -> None:
        if self._worker is None or self._worker.attachment is not attachment:
            self._worker = _Worker(self, attachment)
            attachment.cleanups.callback(self._worker.close)
        self._worker.refresh()


class _Worker:
    def __init__(self, access: GpuAccess, attachment: Attachment) -> None:
        self.attachment = attachment
        self._access = access
        self._changed = threading.Condition()
        self._requests: list[threading.Event] = []
        self._closing = False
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

    def _run(self) -> None:
        warned = False
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closing or self._requests)
                if self._closing:
                    return
                requests, self._requests = self._requests, []
            if self._access.tests:
                registration = self._access.register(self.attachment, self._set_routes)
                try:
                    self._refresh_pools()
                    if registration:
                        registration.serve(self.attachment.session)
                except OSError as error:
                    if not warned:
                        log.info("the GPU's set-up waits for the daemon: %s", error)
                    warned = True
                    time.sleep(_RETRY_SECONDS)
                    self.refresh()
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
        self._set_routes()
        for gone in filter(None, earlier.values()):
            gone.unmap()

    def _set_routes(self) -> None:
        """Returns once the copies that began before it have ended."""
        self.attachment.session.set_pools([pool.route for pool in self._pools.values() if pool])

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
