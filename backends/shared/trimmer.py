"""Keeps a shared directory under its cap, by removing the files that were used longest ago.

Daemons share no count. Each measures the directory again whenever it has written a twentieth of
the cap, so with N writers it can exceed the cap by N - 1 twentieths at worst. Names spread evenly
over the buckets, so a sample of the buckets measures a large directory.
"""

import contextlib
import os
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

BUCKETS = 1024
_CHECKS = 20  # For each cap's worth of writing.
_SAMPLE_FILES = 8192


class _File(NamedTuple):
    used_ns: int
    path: str
    size: int


class Trimmer:
    def __init__(self, root: Path, cap: int) -> None:
        self._root = root
        self._cap = cap
        self._credit = 0  # What may be written before the next pass.
        self._pass: Iterator[None] | None = None
        self._lock = threading.Lock()

    def make_room(self, size: int, seconds: float) -> float:
        """Call it before each write. Returns what is left of `seconds`.

        A pass that takes longer is spread over several calls.
        """
        if size > self._cap // 2:
            raise OSError(f"a record of {size:,} bytes is over half of its size; raise that")
        deadline = time.monotonic() + seconds
        with self._lock:
            while size > self._credit and time.monotonic() < deadline:
                self._pass = self._pass or self._trim(max(size, self._cap // _CHECKS))
                try:
                    next(self._pass)
                except StopIteration:
                    self._pass = None
            self._credit -= size
        return deadline - time.monotonic()

    def _trim(self, room: int) -> Iterator[None]:
        """Yields between files. What is written meanwhile comes out of the room that it makes."""
        self._credit = 0
        buckets = [entry.path for entry in os.scandir(self._root) if entry.is_dir()]
        random.shuffle(buckets)
        sample: list[_File] = []
        sampled = 0
        while sampled < len(buckets) and len(sample) < _SAMPLE_FILES:
            for file in _files_in(buckets[sampled]):
                sample.append(file)
                yield
            sampled += 1
        scale = len(buckets) / max(sampled, 1)
        excess = sum(file.size for file in sample) * scale + room - self._cap
        cutoff_ns = 0
        for file in sorted(sample):
            if excess <= 0:
                break
            Path(file.path).unlink(missing_ok=True)
            excess, cutoff_ns = excess - file.size * scale, file.used_ns
            yield
        for bucket in buckets[sampled:] if cutoff_ns else ():
            for file in _files_in(bucket):
                if file.used_ns <= cutoff_ns:
                    Path(file.path).unlink(missing_ok=True)
                yield
        self._credit += room


def _files_in(bucket: str) -> Iterator[_File]:
    """A dead writer's drafts count too, and go when they are the oldest."""
    with os.scandir(bucket) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # Another host has removed it.
                status = entry.stat()
                yield _File(status.st_mtime_ns, entry.path, status.st_size)
