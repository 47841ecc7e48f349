"""The drive that other tests break must itself do what they tell it to."""

import errno
import fcntl
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import eventually, run

MIB = 1 << 20


def test_direct_requests_are_slowed_failed_hung_and_counted(faulty_drive, cleanups):
    drive, buffer = faulty_drive, mmap.mmap(-1, MIB)
    file = os.open(drive / "file", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    cleanups.callback(os.close, file)
    drive.limit(10 * MIB, on="writes")
    start = time.monotonic()
    assert os.pwrite(file, buffer, 0) == os.pwrite(file, buffer, MIB) == MIB
    assert time.monotonic() - start >= 0.2

    drive.fail(on="reads", file="file", span=range(MIB, MIB + 1))
    drive.fail(errno.ENOSPC, on="writes", times=1)
    assert os.preadv(file, [buffer], 0) == MIB
    with pytest.raises(OSError, match="Input/output error"):
        os.preadv(file, [buffer], MIB)
    with pytest.raises(OSError, match="No space left"):
        os.pwrite(file, buffer, 0)
    assert os.pwrite(file, buffer, 0) == MIB
    counts = drive.counts("file")
    assert (counts["reads"], counts["written_bytes"], counts["failed"]) == (1, 3 * MIB, 2)

    drive.heal()
    drive.hang()
    with ThreadPoolExecutor(20) as threads:
        reads = [threads.submit(os.preadv, file, [buffer], MIB) for _ in range(20)]
        try:
            eventually(lambda: drive.counts()["waiting"] == 20)
        finally:
            drive.heal()
    assert [read.result() for read in reads] == [MIB] * 20


def test_it_has_locks_mappings_and_holes(faulty_drive):
    path = faulty_drive / "file"
    path.write_bytes(b"x" * 8192)
    with path.open("r+b") as first, path.open() as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        with pytest.raises(BlockingIOError):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with mmap.mmap(first.fileno(), 0) as mapped:
            mapped[-1:] = b"y"
    assert run(["fallocate", "--punch-hole", "--length=4096", path]).returncode == 0
    assert (faulty_drive.backing / "file").read_bytes() == bytes(4096) + b"x" * 4095 + b"y"
