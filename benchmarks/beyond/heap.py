"""Measures memory from outside torch: the bytes that glibc's malloc has handed out."""

import ctypes
import gc
import threading
from collections.abc import Callable

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_SAMPLE_SECONDS = 0.001


class _Info(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS.split()]


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _Info


def in_use() -> int:
    info = _mallinfo()
    return info.uordblks + info.hblkhd


def at_rest() -> int:
    gc.collect()
    return in_use()


def peak_growth(work: Callable[[], object]) -> int:
    """The most that was in use during `work`, above what was before it."""
    before = peak = at_rest()
    done = threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.wait(_SAMPLE_SECONDS):
            peak = max(peak, in_use())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return peak - before
