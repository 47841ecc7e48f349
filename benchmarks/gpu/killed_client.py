"""When a killed process's DMA really stops, against when its lock drops and it can be reaped."""

import contextlib
import fcntl
import mmap
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import numpy as np

from ucmd import _native
from ucmd.ipc.copy.cuda.driver import Device, call, cu, register_host_memory

_COPY_BYTES = 256 << 20
_WATCH_SECONDS = 2.5
_COPIES = 300
_TRIALS = 2


def _victim(pipe: Connection, fork: bool) -> None:
    """Queues copies that each leave a new number in the shared file."""
    memory, lock = recv_handle(pipe), recv_handle(pipe)
    fcntl.lockf(lock, fcntl.LOCK_EX)
    shared = np.frombuffer(mmap.mmap(memory, _COPY_BYTES), np.uint8)
    device = Device(0)
    with device.current():
        register_host_memory(shared.ctypes.data, _COPY_BYTES)
        source, stream = device.allocate(_COPY_BYTES), device.new_stream()
        if fork and os.fork() == 0:  # It keeps the driver's descriptors open.
            time.sleep(_WATCH_SECONDS)
            os._exit(0)
        for number in range(1, _COPIES + 1):
            call(cu.cuMemsetD32Async, source + _COPY_BYTES - 4, number, 1, stream)
            call(cu.cuMemcpyAsync, shared.ctypes.data, source, _COPY_BYTES, stream)
    pipe.send(None)
    time.sleep(60)


def _trial(fork: bool) -> str:
    with (
        open(_native.create_memfd("arena"), "r+b") as memory,
        open(_native.create_memfd("lock"), "r+b") as lock,
    ):
        memory.truncate(_COPY_BYTES)
        shared = mmap.mmap(memory.fileno(), _COPY_BYTES)
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        victim = context.Process(target=_victim, args=(theirs, fork))
        victim.start()
        theirs.close()
        assert victim.pid
        for file in (memory, lock):
            send_handle(pipe, file.fileno(), victim.pid)
        pipe.recv()
        os.kill(victim.pid, signal.SIGKILL)
        start, first = time.perf_counter(), shared[-4:]
        seen, events = first, {"last write": 0.0}
        while (elapsed := time.perf_counter() - start) < _WATCH_SECONDS:
            if shared[-4:] != seen:
                seen, events["last write"] = shared[-4:], elapsed
            if "exit" not in events and not victim.is_alive():
                events["exit"] = elapsed
            if "lock dropped" not in events:
                with contextlib.suppress(BlockingIOError):
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    events["lock dropped"] = elapsed
        victim.join()
    before, after = (int.from_bytes(count, "little") for count in (first, seen))
    times = ", ".join(f"{name} {1e3 * seconds:.0f} ms" for name, seconds in events.items())
    late = events["last write"] - events.get("lock dropped", _WATCH_SECONDS)
    verdict = f"wrote for {1e3 * late:.0f} ms after" if late > 0 else "had stopped when"
    return (
        f"{before} done at the kill and {after} in the end; {times}; it {verdict} the lock dropped"
    )


def main() -> None:
    for fork in (False, True):
        copies = f"{_COPIES} copies of {_COPY_BYTES >> 20} MiB queued"
        print(f"{copies}, {'a' if fork else 'no'} forked child alive. Times are from SIGKILL.")
        for _ in range(_TRIALS):
            print(f"  {_trial(fork)}", flush=True)


if __name__ == "__main__":
    main()
