"""Registers an arena with CUDA, so that GPUs can reach it, without stalling those that serve."""

import contextlib
import fcntl
import os
import struct
import threading
import time

from ucmd import _native
from ucmd.ipc.copy.cuda.driver import CudaError, Device, cu, register_host_memory
from ucmd.ipc.faults import log
from ucmd.ipc.text import format_size
from ucmd.ipc.wire.arena_mapping import ArenaMapping

_TIME_PER_DRIVER_TIME = 3
_MOST_PROCESSES = 64
_MOST_PAGE_TABLE_BYTES = 2 << 20  # What one part can cost: the driver grows its tables in steps.
_FLOCK = struct.Struct("hhqqi4x")


class Registration:
    """A thread registers the arena from its start, one small part at a time.

    Each call holds locks that every CUDA process of the host needs. So unless an engine's start
    is waiting, the processes that are registering this arena spend a third of the time in the
    driver between them.
    """

    def __init__(self, arena: ArenaMapping, size: int, epoch: int, devices: list[Device]) -> None:
        """`devices` may grow. Each of them needs page tables for what is registered."""
        self.arena = arena
        self.epoch = epoch
        self._wanted = min(size, arena.size)
        self.over = threading.Event()
        self.driver_seconds = 0.0
        self._devices = devices
        self._size = 0
        self._page_tables: dict[Device, int] = {}
        self._session: _native.Session | None = None
        self._lock = threading.Lock()
        self._hurry_until = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ucmd-register", daemon=True)
        self._thread.start()

    def serve(self, session: _native.Session) -> None:
        """Lets a session's transfers use what is registered, now and later."""
        with self._lock:
            self._session = session
            session.set_registered(self._size, self.epoch)

    def hurry(self, seconds: float) -> None:
        """Goes on with no pauses for up to `seconds`, and waits meanwhile."""
        self._hurry_until = time.monotonic() + seconds
        self.over.wait(seconds)

    def close(self) -> None:
        """Runs after the last copy that could use it."""
        self._closing.set()
        self._thread.join()
        self._session = None
        with contextlib.suppress(CudaError), self._devices[0].current():
            for offset in range(0, self._size, _native.REGISTRATION_BYTES):
                cu.cuMemHostUnregister(self.arena.address + offset)
        for device, size in self._page_tables.items():
            device.taken_bytes -= size
        self._size, self._page_tables = 0, {}

    def _run(self) -> None:
        pause = 0.0
        try:
            while self._size < self._wanted:
                if self._closing.wait(pause):
                    return
                size = min(_native.REGISTRATION_BYTES, self._wanted - self._size)
                self.arena.populate(self._size, size)  # Or the driver would, under its locks.
                processes, start = self._count_processes(), time.monotonic()
                self._register(size)
                end = time.monotonic()
                self.driver_seconds += end - start
                hurried = end < self._hurry_until
                pause = 0 if hurried else (end - start) * (_TIME_PER_DRIVER_TIME * processes - 1)
            log.info("registered %s of the arena with CUDA", format_size(self._size))
        except (CudaError, OSError) as error:
            log.warning(
                "only %s of the arena could be registered with CUDA (%s); "
                "the rest goes through a bounce buffer, which is slower",
                format_size(self._size),
                error,
            )
        finally:
            self.over.set()
            fcntl.lockf(self.arena.file, fcntl.LOCK_UN, _MOST_PROCESSES)

    def _register(self, size: int) -> None:
        free_bytes = {device: device.free_bytes() for device in list(self._devices)}
        for device in free_bytes:
            if device.room() < _MOST_PAGE_TABLE_BYTES:
                raise CudaError(f"cuda:{device.ordinal} has too little free memory for page tables")
        with self._devices[0].current():
            register_host_memory(self.arena.address + self._size, size)
        with self._lock:
            self._size += size
            if self._session:
                self._session.set_registered(self._size, self.epoch)
        for device, before in free_bytes.items():
            # Any larger change is the engine's own doing.
            taken = min(max(before - device.free_bytes(), 0), _MOST_PAGE_TABLE_BYTES)
            device.taken_bytes += taken
            self._page_tables[device] = self._page_tables.get(device, 0) + taken

    def _count_processes(self) -> int:
        """Each that is registering locks one of the first bytes of the arena's file.

        Nobody waits for such a lock, so a process that is stopped holds up no other.
        """
        file, others = self.arena.file, 0
        fcntl.lockf(file, fcntl.LOCK_UN, _MOST_PROCESSES)
        for byte in range(_MOST_PROCESSES):
            with contextlib.suppress(BlockingIOError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                break
        for byte in range(_MOST_PROCESSES):
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
            others += _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, query))[0] != fcntl.F_UNLCK
        return others + 1
