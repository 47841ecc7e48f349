"""Drives that are damaged, full, missing, failing or hung."""

import itertools
import os
import random
from pathlib import Path

import pytest

from support.daemon import eventually
from support.engine import prompt
from support.host import after, as_root, refusal

BLOCK = 64 << 10
KEYS = prompt(1, 20)


@pytest.fixture
def stopped_daemon(start_daemon, start_engine, drive):
    """It has left KEYS at the start of its slab, in order."""
    daemon = start_daemon("--ssd", f"{drive}:16M", dram="8M")
    engine = start_engine(daemon.socket)
    engine.store(KEYS)
    engine.client.close()
    daemon.end()
    return daemon


@pytest.fixture
def spare(directory):
    (directory / "spare").mkdir()
    return directory / "spare"


def _lines_about(daemon, path):
    return [line for line in daemon.log().splitlines() if str(path) in line]


def _states(daemon):
    return [each["state"] for each in daemon.ssd()["drives"]]


def _flip(slab):
    os.pwrite(slab, bytes([os.pread(slab, 1, 8 * BLOCK - 1)[0] ^ 1]), 8 * BLOCK - 1)


DAMAGE_TO_BLOCK_7 = {
    "flipped": _flip,
    "torn": lambda slab: os.pwrite(slab, bytes(4096), 7 * BLOCK + 8192),
    "truncated": lambda slab: os.ftruncate(slab, 7 * BLOCK + 5000),
    "another key's": lambda slab: os.pwrite(slab, os.pread(slab, BLOCK, 0), 7 * BLOCK),
}


@pytest.mark.parametrize("damage", DAMAGE_TO_BLOCK_7)
def test_a_damaged_record_is_a_counted_miss_and_is_not_offered_again(
    stopped_daemon, start_engine, drive, damage
):
    daemon = stopped_daemon.start()
    with (drive / "ucmd.slab").open("r+b") as slab:
        DAMAGE_TO_BLOCK_7[damage](slab.fileno())
    engine = start_engine(daemon.socket)
    assert engine.load(KEYS) == 7
    assert daemon.ssd()["damaged_entries"] >= 1
    assert engine.peek(KEYS) == 7
    eventually(lambda: engine.store(KEYS) == engine.load(KEYS) == 20)
    daemon.end()
    assert start_engine(daemon.start().socket).load(KEYS) == 20


def test_a_row_that_names_another_key_is_a_miss(stopped_daemon, start_engine, drive):
    index, other = drive / "ucmd.index", prompt(2, 1)
    index.write_bytes(index.read_bytes().replace(KEYS[0], other[0]))
    daemon = stopped_daemon.start()
    assert start_engine(daemon.socket).load(other) == 0
    assert daemon.ssd()["damaged_entries"] == 1


@pytest.mark.parametrize("damage", ["noise", "noise after its header", "cut", "deleted"])
def test_a_damaged_index_costs_only_its_hits(stopped_daemon, start_engine, drive, damage):
    index = drive / "ucmd.index"
    whole, noise = index.read_bytes(), random.Random(0).randbytes
    index.unlink()
    if damage != "deleted":
        kept = whole[: 0 if damage == "noise" else 8192]
        index.write_bytes(kept + noise(0 if damage == "cut" else len(whole) - len(kept)))
    engine = start_engine(stopped_daemon.start().socket)
    assert engine.load(KEYS) == 0
    assert engine.store(KEYS) == 20
    stopped_daemon.end()
    assert start_engine(stopped_daemon.start().socket).load(KEYS) == 20


def test_a_directory_of_an_unknown_format_is_named_and_left_untouched(
    stopped_daemon, start_engine, drive
):
    def contents():
        return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in drive.iterdir()}

    assert (drive / "ucmd.format").read_text() == "ucmd-ssd 2\n"
    (drive / "ucmd.format").write_text("ucmd-ssd 3\n")
    before = contents()
    engine = start_engine(stopped_daemon.start().socket)
    assert f"not using {drive}: its ucmd.format says 'ucmd-ssd 3'" in stopped_daemon.log()
    assert engine.load(KEYS) == 0
    assert engine.store(KEYS) == engine.load(KEYS) == 20
    assert "was not purged" in stopped_daemon.ctl("purge", "--all").stderr
    stopped_daemon.end()
    assert contents() == before


def test_a_second_daemon_refuses_the_directory(stopped_daemon, start_engine, directory, drive):
    daemon = stopped_daemon.start()
    line = refusal(directory, "--dram", "2M", "--ssd", f"{drive}:1M")
    assert f"cannot use {drive}: another ucmd daemon" in line
    assert start_engine(daemon.socket).load(KEYS) == 20


@as_root
@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("mount -t tmpfs -o size=1M tmpfs", "too little for 16 MiB"),
        ("mount -t tmpfs -o ro tmpfs", "Read-only file system"),
        ("rmdir", "No such file or directory"),
    ],
    ids=["full", "read-only", "missing"],
)
def test_an_unusable_directory_gets_one_line_and_the_rest_serves(
    start_daemon, start_engine, drive, spare, setup, reason
):
    flags = "--ssd", f"{drive}:16M", "--ssd", f"{spare}:16M"
    daemon = start_daemon(*flags, dram="2M", prefix=after(f"{setup} {drive}", "--mount"))
    engine = start_engine(daemon.socket, blocks=200)
    assert engine.store(prompt(1, 200), durable=True) == engine.load(prompt(1, 200)) == 200
    (line,) = _lines_about(daemon, drive)
    assert reason in line
    assert [each["state"] for each in daemon.ssd()["drives"]] == ["failed", "serving"]


@as_root
def test_a_drive_that_fills_later_keeps_serving_reads(start_daemon, start_engine, drive):
    small = after(f"mount -t tmpfs -o size=17M tmpfs {drive}", "--mount")
    daemon = start_daemon("--ssd", f"{drive}:16M", dram="2M", prefix=small)
    engine = start_engine(daemon.socket, blocks=100)
    engine.store(prompt(1, 100), durable=True)
    daemon.flush()
    with pytest.raises(OSError, match="No space left"):
        Path(f"/proc/{daemon.process.pid}/root{drive}/ballast").write_bytes(bytes(2 << 20))
    engine.store(prompt(2, 100), durable=True)
    result = daemon.ctl("flush")
    assert result.returncode == 1
    assert f"cannot write to {drive}" in result.stderr
    assert engine.load(prompt(1, 100)) == 100
    assert engine.store(prompt(3, 10)) == engine.load(prompt(3, 10)) == 10
    assert len(_lines_about(daemon, f"cannot write to {drive}")) == 1


@pytest.mark.parametrize(("fault", "state"), [("reads", "failed"), ("writes", "read-only")])
def test_when_one_drive_fails_the_other_serves_on(
    start_daemon, start_engine, faulty_drive, spare, fault, state
):
    drive = faulty_drive
    flags = "--ssd", f"{drive}:32M", "--ssd", f"{spare}:32M"
    daemon = start_daemon(*flags, dram="2M")
    engine = start_engine(daemon.socket, blocks=100)
    for seed in range(20):
        engine.store(prompt(seed, 10), durable=True)
    drive.fail(on=fault, file="ucmd.slab")
    for seed in range(20):
        engine.load(prompt(seed, 10))
        engine.store(prompt(seed, 12), durable=True)
    seeds = itertools.count(100)

    def state_under_writes():
        """With nothing left to write, a read-only drive is given the benefit of the doubt."""
        engine.store(prompt(next(seeds), 2))
        return _states(daemon)[0]

    eventually(lambda: state_under_writes() == state)
    assert engine.store(prompt(99, 100), durable=True) == engine.load(prompt(99, 100)) == 100
    assert len(_lines_about(daemon, f"{drive}: Input/output error")) == 1


def test_with_a_hung_drive_lookups_dram_and_ucmctl_go_on(start_daemon, start_engine, faulty_drive):
    drive = faulty_drive
    daemon = start_daemon("--ssd", f"{drive}:64M", dram="8M")
    engine = start_engine(daemon.socket)
    engine.store(KEYS)
    daemon.end()
    engine = start_engine(daemon.start().socket)
    drive.hang()
    assert engine.load(KEYS) == 0
    assert engine.store(prompt(2, 20)) == engine.load(prompt(2, 20)) == 20
    eventually(lambda: daemon.ssd()["drives"][0]["state"] == "stalled")
    assert engine.peek(KEYS) == 0
    assert f"{drive} does not answer" in daemon.ctl("flush").stderr
    for seed in range(3, 13):
        assert engine.store(prompt(seed, 40)) == engine.load(prompt(seed, 40)) == 40

    drive.heal()
    eventually(lambda: engine.load(KEYS) == 20)
    assert engine.load(prompt(12, 40)) == 40
    assert not engine.client.faults


def test_when_one_drive_hangs_the_other_takes_all_writes(
    start_daemon, start_engine, faulty_drive, spare
):
    drive = faulty_drive
    flags = "--ssd", f"{drive}:64M", "--ssd", f"{spare}:64M"
    daemon = start_daemon(*flags, dram="8M")
    engine = start_engine(daemon.socket, blocks=200, timeout=0.5)
    drive.hang(file="ucmd.slab")
    engine.store(prompt(1, 200), durable=True)
    eventually(lambda: daemon.ssd()["drives"][0]["state"] == "stalled")
    engine = start_engine(daemon.socket, blocks=200)
    assert engine.store(prompt(2, 200), durable=True) == engine.load(prompt(2, 200)) == 200
    assert engine.store(prompt(3, 20)) == 20
    assert daemon.end() == 0
    assert f"stopping without a full flush: {drive} does not answer" in daemon.log()

    # Its worker cannot exit while it has a request on the drive.
    assert start_engine(daemon.start().socket).load(prompt(3, 20)) == 20
    assert _states(daemon) == ["failed", "serving"]
    drive.heal()
    eventually(lambda: _states(daemon) == ["serving", "serving"], 30)


def test_a_block_on_a_hung_drive_can_be_stored_again_on_another(
    start_daemon, start_engine, faulty_drive, spare
):
    drive = faulty_drive
    daemon = start_daemon("--ssd", f"{drive}:64M", dram="8M")
    engine, keys = start_engine(daemon.socket, blocks=300), prompt(1, 300)
    assert engine.store(keys, durable=True) == 300
    daemon.end()
    flags = "--ssd", f"{drive}:64M", "--ssd", f"{spare}:64M"
    daemon = start_daemon(*flags, dram="8M")
    engine = start_engine(daemon.socket, blocks=300)
    drive.hang(file="ucmd.slab")
    for first in range(20):  # More reads than a drive is given at once.
        engine.peek(keys[first : first + 1])
    assert engine.load(keys[20:]) == 0
    eventually(lambda: daemon.ssd()["drives"][0]["state"] == "stalled")
    assert engine.store(keys, durable=True) == engine.load(keys) == 300


def test_what_is_flushed_after_the_index_was_replaced_comes_back(
    stopped_daemon, start_engine, drive
):
    index = drive / "ucmd.index"
    daemon = stopped_daemon.start()
    engine = start_engine(daemon.socket)
    os.truncate(index, 8192)
    engine.store(prompt(2, 1))
    eventually(lambda: "starting a new one" in daemon.log())
    daemon.end()
    assert start_engine(daemon.start().socket).load(prompt(2, 1)) == 1


@pytest.fixture
def on_faulty_drive(start_daemon, start_engine, faulty_drive):
    """KEYS are at the start of the drive's slab, in order, and not in DRAM."""
    daemon = start_daemon("--ssd", f"{faulty_drive}:16M", dram="8M")
    start_engine(daemon.socket).store(KEYS)
    daemon.end()
    return daemon.start(), start_engine(daemon.socket, timeout=5)


def test_reads_and_writes_that_fail_for_a_moment_are_tried_again(on_faulty_drive, faulty_drive):
    daemon, engine = on_faulty_drive
    faulty_drive.fail(on="reads", file="ucmd.slab", times=12)
    assert engine.load(KEYS) == 20
    faulty_drive.fail(on="writes", file="ucmd.slab", times=3)
    engine.store(prompt(2, 20))
    ssd = daemon.flush()
    assert faulty_drive.counts()["failed"] == 15
    assert (ssd["blocks"], ssd["damaged_entries"], _states(daemon)) == (40, 0, ["serving"])


def test_a_drive_that_failed_rejoins_with_all_its_blocks(on_faulty_drive, faulty_drive):
    daemon, engine = on_faulty_drive
    faulty_drive.fail(on="reads", file="ucmd.slab")
    assert engine.load(KEYS) == 0
    eventually(lambda: _states(daemon) == ["failed"])
    assert engine.store(prompt(2, 20)) == 20
    faulty_drive.heal()
    eventually(lambda: _states(daemon) == ["serving"], 30)
    assert engine.load(KEYS) == 20
    assert (daemon.flush()["blocks"], daemon.ssd()["damaged_entries"]) == (40, 0)


def test_a_block_on_a_bad_sector_is_a_miss_until_it_is_stored_again(on_faulty_drive, faulty_drive):
    daemon, engine = on_faulty_drive
    faulty_drive.fail(on="reads", file="ucmd.slab", span=range(7 * BLOCK, 7 * BLOCK + 1))
    assert engine.load(KEYS) == 7
    assert daemon.ssd()["blocks"] == 20
    assert engine.store(KEYS) == engine.load(KEYS) == 20
    assert (daemon.flush()["written_bytes"], _states(daemon)) == (BLOCK, ["serving"])


def test_a_missing_directory_joins_once_it_is_made(start_daemon, start_engine, directory):
    daemon = start_daemon("--ssd", f"{directory}/later:16M")
    start_engine(daemon.socket).store(KEYS)
    assert daemon.ctl("doctor").returncode == 1
    (directory / "later").mkdir()
    eventually(lambda: _states(daemon) == ["serving"], 30)
    assert daemon.flush()["blocks"] == 20


def test_a_stopped_worker_is_stalled_and_a_killed_one_is_replaced(stopped_daemon, start_engine):
    daemon = stopped_daemon.start()
    (worker,) = daemon.workers()
    worker.suspend()
    eventually(lambda: _states(daemon) == ["stalled"], 20)
    engine = start_engine(daemon.socket)
    assert (engine.peek(KEYS), engine.store(prompt(2, 20))) == (0, 20)
    worker.kill()
    eventually(lambda: _states(daemon) == ["serving"] and engine.load(KEYS) == 20, 30)
    assert daemon.flush()["blocks"] == 40


def test_the_next_daemon_leaves_alone_the_pages_of_a_read_that_hangs(on_faulty_drive, faulty_drive):
    daemon, engine = on_faulty_drive
    faulty_drive.hang(on="reads", file="ucmd.slab")
    engine.peek(KEYS[:4])
    eventually(lambda: faulty_drive.counts()["waiting"])
    daemon.crash_and_restart()
    assert daemon.dram()["held_bytes"] == 4 * BLOCK
    eventually(lambda: engine.store(prompt(2, 60)) == 60)
    faulty_drive.heal()
    eventually(lambda: _states(daemon) == ["serving"] and not daemon.dram()["held_bytes"], 30)
    assert (engine.load(prompt(2, 60)), engine.load(KEYS)) == (60, 20)
