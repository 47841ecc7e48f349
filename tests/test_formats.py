"""What a release stored opens in every later one. A sample is never made again, only added to.

`python tests/test_formats.py NAME`, with `tests` on PYTHONPATH, adds one from this release.
"""

import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from support.daemon import Daemon
from support.engine import Engine, prompt
from ucmd.backends.segments import NamedSegments

SAMPLES = Path(__file__).with_name("samples")
BLOCKS, BLOCK_BYTES = 3, 5000


def shm_prefix(socket):
    return str(NamedSegments(socket).lock_prefix).removesuffix("lock-")


@pytest.fixture(params=sorted(SAMPLES.glob("*.tar.xz")), ids=lambda path: path.name)
def sample(request, directory):
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    return directory


def test_a_stored_ssd_directory_opens(sample, start_daemon, start_engine):
    daemon = start_daemon("--ssd", f"{sample}/ssd:1M")
    engine = start_engine(daemon.socket, block_bytes=BLOCK_BYTES)
    assert engine.load(prompt(1, BLOCKS)) == BLOCKS


def test_a_left_arena_is_adopted(sample, start_daemon, start_engine):
    socket = sample / "ucmd.sock"
    for segment in (sample / "shm").iterdir():
        shutil.copy(segment, shm_prefix(socket) + segment.name)
    daemon = start_daemon(socket=socket, dram=None)
    engine = start_engine(daemon.socket, block_bytes=BLOCK_BYTES)
    assert engine.load(prompt(1, BLOCKS)) == BLOCKS


def add_sample(name, directory):
    (directory / "ssd").mkdir()
    daemon = Daemon(directory / "ucmd.sock", ["--dram", "2M", "--ssd", f"{directory}/ssd:1M"])
    engine = Engine(daemon.start().socket, block_bytes=BLOCK_BYTES)
    engine.store(prompt(1, BLOCKS))
    engine.client.close()
    daemon.flush()
    daemon.end(signal.SIGUSR1)
    with tarfile.open(SAMPLES / f"{name}.tar.xz", "x:xz") as archive:
        archive.add(directory / "ssd", "ssd")
        for segment in daemon.segments():
            archive.add(segment, "shm/" + str(segment).removeprefix(shm_prefix(daemon.socket)))
    daemon.clean_up()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        add_sample(sys.argv[1], Path(scratch))
