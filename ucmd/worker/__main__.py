"""Carries out the jobs of one backend. ucmd/daemon/backend/jobs.py has the socket's other end.

A job's kind names a method of a DriveWorker or a StoreWorker. One that returns an iterator reports
each item as progress.
"""

import fcntl
import logging
import os
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import msgpack

from ucmd import _native
from ucmd.ipc.wire import control
from ucmd.worker import connect_to_daemon
from ucmd.worker.job import Fatal, reason_of, view_of

# Each queue's threads, and the kinds that it takes. So a lookup never waits behind a write.
_QUEUES = (
    (4, ("exists",)),
    (8, ("read",)),
    (6, ("write", "touch")),
    (1, ("purge", "sweep", "delete", "erase")),
    (1, ("open_drive", "open_store", "rows", "save", "sync", "check")),
)
_POPULATE_STEP_BYTES = 32 << 20


class Worker(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._daemon = connect_to_daemon()
        self._sending = threading.Lock()
        self._queues: dict[str, SimpleQueue[control.Message]] = {}
        self._backend: object = self

    def run(self) -> None:
        descriptors: list[int] = []
        job = control.receive(self._daemon, descriptors=descriptors)
        self._attach(*descriptors, **job["arguments"])
        self._send(id=job["id"], result=None)
        for threads, kinds in _QUEUES:
            queue: SimpleQueue[control.Message] = SimpleQueue()
            self._queues |= dict.fromkeys(kinds, queue)
            for _ in range(threads):
                threading.Thread(target=self._work, args=(queue,), daemon=True).start()
        while True:
            job = control.receive(self._daemon)
            self._queues[job["kind"]].put(job)

    def open_drive(self, **arguments: Any) -> None:
        from ucmd.worker.drive import DriveWorker

        self._backend = DriveWorker(self._arena, **arguments)

    def open_store(self, **arguments: Any) -> tuple[bool, bool, bool]:
        from ucmd.worker.store import StoreWorker

        self._backend = store = StoreWorker(self._arena, self._size, **arguments)
        return store.abilities

    def emit(self, record: logging.LogRecord) -> None:
        self._send(log=record.getMessage(), level=record.levelno)

    def _attach(self, arena: int, lock: int, size: int, reach: int) -> None:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._mapping, self._size = _native.Mapping(arena, reach), size
        self._arena = view_of(self._mapping)
        threading.Thread(target=self._populate, daemon=True).start()

    def _populate(self) -> None:
        """The first touch of a page is five times slower."""
        for offset in range(0, self._size, _POPULATE_STEP_BYTES):
            self._mapping.populate(offset, min(_POPULATE_STEP_BYTES, self._size - offset))

    def _work(self, queue: "SimpleQueue[control.Message]") -> None:
        while True:
            job = queue.get()
            method: Callable[..., object] = getattr(self._backend, job["kind"])
            try:
                result = method(**job["arguments"])
                if isinstance(result, Iterator):
                    for progress in result:
                        self._send(id=job["id"], progress=progress)
                    result = None
                self._send(id=job["id"], result=result)
            except Fatal as fatal:
                self._send(fatal=reason_of(fatal.__cause__ or fatal))
            except Exception as error:
                self._send(id=job["id"], error=reason_of(error))

    def _send(self, **answer: object) -> None:
        data = msgpack.packb(answer, unicode_errors="replace")
        with self._sending:
            self._daemon.sendall(data)


if __name__ == "__main__":
    try:
        worker = Worker()
        logging.getLogger("ucmd").addHandler(worker)
        logging.getLogger("ucmd").setLevel(logging.INFO)
        worker.run()
    finally:
        os._exit(1)  # The one sure way to stop a client's threads from touching the arena.
