"""`purge --salt` and `--max-age` leave no byte in the arena, on a drive or in a store."""

import shutil
import signal
import time

import numpy as np
import pytest

from support.config_file import ConfigFile
from support.daemon import UCMCTL, eventually, run
from support.engine import content, prompt
from support.samples import BLOCK_BYTES, BLOCKS, SAMPLES, shm_prefix
from support.stores import Directory, await_serving, fetch_and_load
from ucmd import block_hashes


def salted(salt, blocks=24, seed=0):
    return block_hashes(np.arange(blocks) + (seed << 32), 1, salt)


def arena_files(daemon):
    """Closing a lock's file would drop this process's lock on it."""
    return [file for file in daemon.segments() if "-lock-" not in file.name]


def found_in(files, keys, block_bytes=64 << 10):
    """How many of the blocks have their first bytes in some file."""
    data = b"".join(file.read_bytes() for file in files if file.is_file())
    return sum(row[:64].tobytes() in data for row in content(keys, block_bytes))


@pytest.fixture
def store(directory):
    return Directory(directory).start()


@pytest.fixture
def places(drive, directory):
    return lambda daemon: [*arena_files(daemon), *drive.iterdir(), *directory.glob("shared/**/*")]


@pytest.mark.parametrize("restart", [None, signal.SIGKILL, signal.SIGTERM])
def test_a_salt_is_erased_everywhere_and_no_other(
    start_daemon, start_engine, drive, store, places, restart
):
    flags = "--ssd", f"{drive}:8M", "--store", store.url, "--policy", "lru"
    daemon = await_serving(start_daemon(*flags, dram="3M"))
    one, two = (start_engine(daemon.socket, model=name) for name in ("one", "two"))
    secrets = [salted("alice", seed=0), salted(b"alice", seed=1), salted("alice", seed=2)]
    others = [salted("alice2"), salted(None), salted("bob")]
    plain = [bytes(key) for key in salted("anything", seed=3)]
    for engine, keys, options in [
        (one, plain, {"salt": "alice"}),
        (one, secrets[0], {}),
        *((one, keys, {}) for keys in others),
        (two, secrets[1][:], {}),
        (two, list(secrets[2]), {}),
    ]:
        assert engine.store(keys, durable=True, **options) == 24
        daemon.flush()
    if restart:
        daemon.end(restart)
        await_serving(daemon.start())
        eventually(lambda: one.client.connected and two.client.connected)
    assert fetch_and_load(one, plain) == 24  # It has left the drive, so this comes from the store.
    assert all(found_in(places(daemon), keys) == 24 for keys in (plain, *secrets))

    done = daemon.ctl("purge", "--salt", "alice")
    assert done.returncode == 0, done.stderr
    assert not any(found_in(places(daemon), keys) for keys in (plain, *secrets))
    assert [fetch_and_load(one, keys) for keys in (plain, secrets[0], *others)] == [
        0,
        0,
        24,
        24,
        24,
    ]
    shown = (
        done.stdout + done.stderr + daemon.log() + daemon.ctl("stats", "--json").stdout
    ).encode()
    assert b"bob" not in shown
    assert b"alice" not in shown + b"".join(f.read_bytes() for f in places(daemon) if f.is_file())
    assert one.store(secrets[0]) == one.load(secrets[0]) == 24


def test_salts_may_come_on_standard_input_but_not_be_empty(daemon, start_engine):
    engine = start_engine(daemon.socket)
    for salt in ("a", "é b", "c"):
        engine.store(salted(salt))
    assert engine.kv.pin(salted("a"), 60) == 24
    assert "--salt is empty" in daemon.ctl("purge", "--salt", "").stderr
    command = [*UCMCTL, "purge", "--salt", "-", "--socket", daemon.socket]
    assert run(command, input="\ufeffa\r\né b\r\n\r\n").returncode == 0
    assert [engine.peek(salted(salt)) for salt in ("a", "é b", "c")] == [0, 0, 24]
    assert daemon.stats()["pins"]["count"] == 0


def test_a_drive_that_was_away_is_purged_of_the_salt_before_it_serves(
    start_daemon, start_engine, drive
):
    daemon = start_daemon("--ssd", f"{drive}:8M")
    engine = start_engine(daemon.socket)
    for salt in ("alice", "bob"):
        engine.store(salted(salt))
    daemon.end()
    away = drive.rename(drive.with_name("away"))
    assert "was not purged" in daemon.start().ctl("purge", "--salt", "alice").stderr
    away.rename(drive)
    eventually(lambda: daemon.ssd()["drives"][0]["state"] == "serving", 20)
    assert found_in(drive.iterdir(), salted("alice")) == 0
    assert (engine.load(salted("alice")), engine.load(salted("bob"))) == (0, 24)


def test_blocks_are_gone_by_their_age_however_they_are_used(
    start_daemon, start_engine, drive, store, places
):
    flags = "--ssd", f"{drive}:16M", "--store", store.url, "--max-age", "6s"
    daemon = await_serving(start_daemon(*flags, dram="2M"))
    engine = start_engine(daemon.socket)
    for seed in (1, 2):
        engine.store(prompt(seed, 24), durable=True)
    stored = time.monotonic()
    engine.kv.pin(prompt(2, 4), 600)
    daemon.flush()
    time.sleep(max(stored + 2 - time.monotonic(), 0))
    assert engine.load(prompt(1, 24)) == 24  # Coming back from the drive makes it no younger.
    time.sleep(max(stored + 5 - time.monotonic(), 0))
    engine.store(prompt(3, 8))
    time.sleep(max(stored + 6 - time.monotonic(), 0))
    assert [fetch_and_load(engine, prompt(seed, 8)) for seed in (1, 2, 3)] == [0, 0, 8]
    eventually(lambda: not any(found_in(places(daemon), prompt(seed, 24)) for seed in (1, 2)), 3)
    assert engine.store(prompt(1, 24)) == engine.load(prompt(1, 24)) == 24


def test_no_old_block_is_served_when_the_sweep_is_late(start_daemon, start_engine, drive):
    daemon = start_daemon("--ssd", f"{drive}:16M", "--max-age", "2s", dram="2M")
    engine = start_engine(daemon.socket, timeout=30)
    for seed in (1, 2):
        engine.store(prompt(seed, 24), durable=True)
    with daemon.stopped():
        time.sleep(2.1)
        loads = [engine.kv.load(prompt(seed, 24), range(24)) for seed in (2, 1)]
    assert [load.wait() for load in loads] == [0, 0]


def test_age_counts_from_the_first_host_and_through_a_reload(
    start_daemon, start_engine, store, directory
):
    file = ConfigFile(directory / "ucmd.toml", store=[store.url])
    near = await_serving(start_daemon("--config", file.path))
    far = await_serving(start_daemon("--store", store.url))
    start_engine(far.socket).store(prompt(1, 8))
    far.flush()
    time.sleep(2)
    engine = start_engine(near.socket)
    assert fetch_and_load(engine, prompt(1, 8)) == 8
    file.reload(near, max_age="2s")
    assert fetch_and_load(engine, prompt(1, 8)) == 0
    eventually(lambda: not store.files())
    file.reload(near, max_age=None)
    engine.store(prompt(1, 8))
    time.sleep(2.2)
    assert engine.load(prompt(1, 8)) == 8


@pytest.mark.parametrize("by_age", [False, True])
def test_the_first_releases_blocks_could_be_anyones_and_of_any_age(
    start_daemon, start_engine, directory, by_age
):
    shutil.unpack_archive(SAMPLES / "format-1.tar.xz", directory)
    socket = directory / "ucmd.sock"
    for segment in (directory / "shm").iterdir():
        shutil.copy(segment, shm_prefix(socket) + segment.name)
    flags = "--ssd", f"{directory}/ssd:1M", "--store", Directory(directory).url
    daemon = await_serving(start_daemon(*flags, *["--max-age=30d"] * by_age, socket=socket))
    engine = start_engine(socket, block_bytes=BLOCK_BYTES)
    engine.store(prompt(7, BLOCKS))
    if not by_age:
        assert daemon.dram()["blocks"] == 3 * BLOCKS
        assert daemon.ctl("purge", "--salt", "alice").returncode == 0
    assert [fetch_and_load(engine, prompt(seed, BLOCKS)) for seed in (1, 7)] == [0, BLOCKS]
    files = [*arena_files(daemon), directory / "ssd/ucmd.slab", *directory.glob("shared/**/*")]
    eventually(lambda: found_in(files, prompt(1, BLOCKS), BLOCK_BYTES) == 0)
