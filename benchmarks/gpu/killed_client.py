"""When a killed process's DMA really stops, against when its lock drops and its pidfd fires."""

import fcntl
import mmap
import multiprocessing
import os
import select
import signal
import tempfile
import time
from multiprocessing.connection import Connection

import numpy as np

from ucmd.ipc.cuda.driver import Device, call, cu, register_host_memory

_COPY_BYTES = 256 << 20
_WATCH_SECONDS = 2.5
_TRIALS = 3


def _victim(pipe: Connection, path: str, copies: int, fork: bool) -> None:
    """Queues copies that each leave a new number in the shared file."""
    memory, lock = os.open(path, os.O_RDWR), os.open(f"{path}.lock", os.O_RDWR)
    fcntl.lockf(lock, fcntl.LOCK_EX)
    shared = np.frombuffer(mmap.mmap(memory, _COPY_BYTES), np.uint8)
    device = Device(0)
    with device.current():
        register_host_memory(shared.ctypes.data, _COPY_BYTES)
        source, stream = device.allocate(_COPY_BYTES), device.new_stream()
        if fork and os.fork() == 0:  # It keeps the driver's descriptors open.
            time.sleep(_WATCH_SECONDS)
            os._exit(0)
        for number in range(1, copies + 1):
            call(cu.cuMemsetD32Async, source + _COPY_BYTES - 4, number, 1, stream)
            call(cu.cuMemcpyAsync, shared.ctypes.data, source, _COPY_BYTES, stream)
    pipe.send(None)
    time.sleep(60)


def _trial(path: str, copies: int, fork: bool) -> dict[str, float]:
    """Milliseconds from SIGKILL to each event."""
    with open(path, "w+b") as memory, open(f"{path}.lock", "w") as lock:
        memory.truncate(_COPY_BYTES)
        shared = mmap.mmap(memory.fileno(), _COPY_BYTES)
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        victim = context.Process(target=_victim, args=(theirs, path, copies, fork))
        victim.start()
        theirs.close()
        assert victim.pid
        death = os.pidfd_open(victim.pid)
        pipe.recv()
        os.kill(victim.pid, signal.SIGKILL)
        start, seen, events = time.perf_counter(), shared[-4:], {"last write": 0.0}
        while (elapsed := time.perf_counter() - start) < _WATCH_SECONDS:
            if shared[-4:] != seen:
                seen, events["last write"] = shared[-4:], 1e3 * elapsed
            if "pidfd" not in events and select.select([death], [], [], 0)[0]:
                events["pidfd"] = 1e3 * elapsed
            if "lock" not in events:
                try:
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    events["lock"] = 1e3 * elapsed
                except BlockingIOError:
                    pass
        victim.join()
        os.close(death)
        return events


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        for copies, fork in ((300, False), (300, True)):
            print(f"{copies} copies of 256 MiB queued, {'a' if fork else 'no'} forked child alive")
            for trial in range(_TRIALS):
                events = _trial(f"{directory}/{fork}{trial}", copies, fork)
                print(
                    "  " + ", ".join(f"{name} {ms:.0f} ms" for name, ms in sorted(events.items()))
                )


if __name__ == "__main__":
    main()
