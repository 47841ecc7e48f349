"""What a release stored opens in every later one. A sample is never made again, only added to.

Run this file with a NAME, and with `tests` on PYTHONPATH, to add one from this release.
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
from support.samples import (
    BLOCK_BYTES,
    BLOCKS,
    SAMPLES,
    compressible,
    load_compressible,
    shm_prefix,
)
from support.stores import Directory, await_serving, fetch_and_load


@pytest.fixture(params=sorted(SAMPLES.glob("*.tar.xz")), ids=lambda path: path.name)
def sample(request, directory):
    shutil.unpack_archive(request.param, directory)
    return directory


def test_a_stored_ssd_directory_opens(sample, start_daemon, start_engine):
    daemon = start_daemon("--ssd", f"{sample}/ssd:1M")
    engine = start_engine(daemon.socket, block_bytes=BLOCK_BYTES)
    assert engine.load(prompt(1, BLOCKS)) == BLOCKS
    assert load_compressible(daemon)


def test_a_left_arena_is_adopted(sample, start_daemon, start_engine):
    socket = sample / "ucmd.sock"
    for segment in (sample / "shm").iterdir():
        shutil.copy(segment, shm_prefix(socket) + segment.name)
    daemon = start_daemon(socket=socket, dram=None)
    engine = start_engine(daemon.socket, block_bytes=BLOCK_BYTES)
    assert engine.load(prompt(1, BLOCKS)) == BLOCKS


def test_a_shared_directory_is_read(sample, start_daemon, start_engine):
    daemon = await_serving(start_daemon("--store", Directory(sample).url, "--store-wait", 30))
    engine = start_engine(daemon.socket, block_bytes=BLOCK_BYTES)
    assert fetch_and_load(engine, prompt(1, BLOCKS)) == BLOCKS
    assert load_compressible(daemon)


def add_sample(name, directory):
    (directory / "ssd").mkdir()
    flags = "--dram=2M", f"--ssd={directory}/ssd:1M", "--ssd-compress"
    store = f"--store={Directory(directory).start().url}&compress=yes"
    daemon = Daemon(directory / "ucmd.sock", [*flags, store])
    engine = Engine(daemon.start().socket, block_bytes=BLOCK_BYTES)
    engine.store(prompt(1, BLOCKS))
    kv = engine.client.register("compressible", [compressible()])
    kv.store(prompt(2, BLOCKS), range(BLOCKS)).wait()
    engine.client.close()
    daemon.flush()
    daemon.end(signal.SIGUSR1)
    with tarfile.open(SAMPLES / f"{name}.tar.xz", "x:xz") as archive:
        for folder in ("ssd", "shared"):
            archive.add(directory / folder, folder)
        for segment in daemon.segments():
            archive.add(segment, "shm/" + str(segment).removeprefix(shm_prefix(daemon.socket)))
    daemon.clean_up()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        add_sample(sys.argv[1], Path(scratch))
