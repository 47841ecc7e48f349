"""`ucmctl reload`, and a restart with another size of DRAM."""

import json
import os
import re
import resource
import signal
import threading
from pathlib import Path

import pytest

from support.child import tell
from support.config_file import ConfigFile
from support.daemon import UCMCTL, eventually, on_a_terminal
from support.engine import Engine, HybridEngine, prompt
from support.mid_copy import BLOCK_BYTES, BLOCKS, pause_in_mid_copy
from support.stores import Directory, await_serving, fetch_and_load
from ucmd import _native

MIB = 1 << 20


@pytest.fixture
def file(directory):
    return ConfigFile(directory / "ucmd.toml", dram="16M", policy="lru")


@pytest.fixture
def start(file, start_daemon):
    def start(*flags, options=None, **settings):
        file.change(**settings)
        return start_daemon("--config", file.path, *flags, dram=None, **options or {})

    return start


def arena_bytes(daemon):
    """What the host has given it."""
    for link in Path(f"/proc/{daemon.process.pid}/fd").iterdir():
        if link.exists() and "arena" in os.readlink(link):
            return 512 * link.stat().st_blocks


def await_drives(daemon, count):
    eventually(lambda: [d["state"] for d in daemon.ssd()["drives"]] == ["serving"] * count)


@pytest.mark.parametrize("backing", ["shm", "memfd"])
@pytest.mark.parametrize("policy", _native.policy_names())
def test_dram_grows_and_shrinks_under_an_attached_engine(
    start, file, start_engine, backing, policy
):
    daemon = start(backing=backing, policy=policy, decline_stores=False)
    engine = start_engine(daemon.socket)
    prompts = [prompt(seed, 64) for seed in range(12)]  # 4 MiB each.
    assert [engine.store(keys) for keys in prompts[:4]] == [64] * 4
    assert file.reload(daemon, dram="48M")["changes"] == ["dram: 16 MiB to 48 MiB"]
    assert [engine.store(keys) for keys in prompts[4:]] == [64] * 8
    assert [engine.load(keys) for keys in prompts] == [64] * 12
    assert arena_bytes(daemon) == 48 * MIB

    assert file.reload(daemon, dram="8M")["notes"] == []
    assert arena_bytes(daemon) == daemon.dram()["capacity_bytes"] == 8 * MIB
    assert sum(engine.load(keys) for keys in prompts) == 128
    assert engine.store(prompt(99, 64)) == engine.load(prompt(99, 64)) == 64
    assert engine.client.faults == {}


def test_a_shrink_keeps_the_blocks_that_the_policy_prefers_wherever_they_lie(
    start, file, start_engine
):
    daemon = start(dram="32M")
    engine = start_engine(daemon.socket, block_bytes=50_000)
    hybrid = HybridEngine(daemon.socket)
    with hybrid.client:
        for seed in range(6):
            engine.store(prompt(seed, 64))
        hybrid.store(prompt(9, 20))
        file.reload(daemon, dram="6M")
        assert (engine.load(prompt(5, 64)), hybrid.load(prompt(9, 20))) == (64, 20)
        assert engine.load(prompt(0, 64)) == 0
        daemon.crash_and_restart()
        eventually(lambda: engine.client.connected and hybrid.client.connected)
        assert (engine.load(prompt(5, 64)), hybrid.load(prompt(9, 20))) == (64, 20)


def _load_until_told(pipe, socket):
    engine = Engine(socket, BLOCKS, BLOCK_BYTES, timeout=60, copy_threads=1)
    engine.store(keys := prompt(1, BLOCKS))
    tell(pipe)
    while not pipe.poll():
        count = engine.load(keys)
    return count


def test_a_stopped_client_delays_only_the_return_of_memory(start, file, start_engine, start_child):
    daemon = start(dram="128M")
    engine = start_engine(daemon.socket, blocks=256, model="other")
    for seed in range(4):  # So that the child's blocks lie past the new end.
        engine.store(prompt(seed, 256))
    child = start_child(_load_until_told, daemon.socket)
    child.receive()
    child.resume()
    pause_in_mid_copy(child, daemon, "loaded_blocks")
    (note,) = file.reload(daemon, dram="60M")["notes"]
    assert "68 MiB goes back to the host once" in note
    assert "68 MiB goes back" in daemon.ctl("stats").stdout
    for dram in ("128M", "32M"):  # Its pages must not be handed out, whatever the size.
        file.reload(daemon, dram=dram)
        for seed in range(10, 20):
            assert engine.store(prompt(seed, 256)) == engine.load(prompt(seed, 256)) == 256
    assert daemon.ctl("purge", "--erase-only").returncode == 1
    assert arena_bytes(daemon) == 128 * MIB
    child.resume("stop")
    child.unpause()
    assert child.receive() > 0  # It has checked every byte.
    eventually(lambda: arena_bytes(daemon) == 32 * MIB)
    assert daemon.ctl("purge", "--erase-only").returncode == 0


def test_a_restart_with_another_size_keeps_what_fits(start, file, start_engine):
    daemon = start()
    engine = start_engine(daemon.socket)
    for seed in range(4):
        engine.store(prompt(seed, 64))
    for dram, kept in (("32M", 256), ("4M", 64)):
        file.change(dram=dram)
        daemon.end(signal.SIGUSR1)
        daemon.start()
        eventually(lambda: engine.client.connected)
        assert sum(engine.load(prompt(seed, 64)) for seed in range(4)) == kept
        assert arena_bytes(daemon) == int(dram[:-1]) * MIB


def test_a_client_short_of_addresses_follows_the_arena(start, file, start_child):
    daemon = start()
    child = start_child(_store_with_few_addresses, daemon.socket)
    child.receive()
    file.reload(daemon, dram="64M")
    child.resume()
    assert child.receive() == 10 * 64


def _store_with_few_addresses(pipe, socket):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    engine = Engine(socket)
    tell(pipe)
    eventually(lambda: engine.client.faults and engine.client.connected)
    for seed in range(10):
        engine.store(prompt(seed, 64))
    return sum(engine.load(prompt(seed, 64)) for seed in range(10))


def test_drives_come_and_go_under_load(start, file, start_engine, directory):
    daemon = start(dram="4M")
    a, b = directory / "a", directory / "b"
    a.mkdir()
    b.mkdir()
    engine, busy = (
        start_engine(daemon.socket),
        start_engine(daemon.socket, block_bytes=4096, model="busy"),
    )
    stop, failures = threading.Event(), []

    def work():
        try:
            for seed in range(100_000):
                busy.store(prompt(seed % 50, 2))
                busy.load(prompt(seed * 7 % 50, 2))
                if stop.wait(0.001):
                    return
        except AssertionError as error:
            failures.append(error)

    (thread := threading.Thread(target=work)).start()
    try:
        engine.store(prompt(0, 16))
        file.reload(daemon, ssd=[f"{a}:32M"])
        await_drives(daemon, 1)
        daemon.flush()
        for seed in range(1, 5):
            engine.store(prompt(seed, 32), durable=True)
        daemon.flush()
        assert engine.load(prompt(0, 16)) == 16  # It was in DRAM before the drive came.

        file.reload(daemon, ssd=[f"{b}:16M"])  # It takes the first one's number.
        await_drives(daemon, 1)
        assert engine.peek(prompt(1, 32)) == 0
        engine.store(prompt(9, 32), durable=True)
        daemon.flush()
        file.reload(daemon, ssd=None)
        assert (daemon.ssd()["drives"], daemon.workers()) == ([], [])

        file.reload(daemon, ssd=[f"{b}:24M", f"{a}:32M"])
        await_drives(daemon, 2)
        assert [engine.load(prompt(seed, 32)) for seed in (1, 2, 3, 4, 9)] == [32] * 5
        assert daemon.ssd()["damaged_entries"] == 0
    finally:
        stop.set()
        thread.join()
    assert (failures, engine.client.faults) == ([], {})


def test_a_hung_drive_can_be_removed(start, file, start_engine, faulty_drive, drive):
    daemon = start(dram="4M", ssd=[f"{faulty_drive.path}:16M"])
    engine = start_engine(daemon.socket)
    faulty_drive.hang()
    engine.store(prompt(1, 16))
    file.reload(daemon, ssd=[f"{drive}:16M"])
    await_drives(daemon, 1)
    for seed in range(2, 6):
        assert engine.store(prompt(seed, 32), durable=True) == 32
    daemon.flush()
    assert engine.load(prompt(2, 32)) == 32


def test_a_store_comes_and_goes(start, file, start_daemon, start_engine, directory):
    url = Directory(directory).start().url
    near, far = start(), await_serving(start_daemon("--store", url))
    ours, theirs = start_engine(near.socket), start_engine(far.socket)
    ours.store(prompt(1, 8))
    for seed in (2, 3):
        theirs.store(prompt(seed, 8))
    far.flush()
    file.reload(near, store=[url])
    await_serving(near).flush()
    assert fetch_and_load(theirs, prompt(1, 8)) == fetch_and_load(ours, prompt(2, 8)) == 8
    file.reload(near, store=None)
    assert (fetch_and_load(ours, prompt(3, 8)), near.workers()) == (0, [])
    assert ours.load(prompt(2, 8)) == 8


def test_a_new_quota_counts_the_blocks_that_are_there(start, file, start_engine):
    daemon = start()
    small, large = (start_engine(daemon.socket, model=name) for name in ("small", "large"))
    small.store(prompt(0, 64))
    for seed in range(3):
        large.store(prompt(seed, 64))
    file.reload(daemon, quota=["large:25%"])
    assert daemon.stats()["quota_bytes"] == {"large": 12 * MIB}
    small.store(prompt(1, 64))
    assert small.peek(prompt(0, 64)) == 64  # Though it is the oldest.
    file.reload(daemon, quota=["typo:25%"])
    assert "Warning: Quota typo:25% covers nothing" in daemon.ctl("stats").stdout
    file.reload(daemon, quota=None)
    assert large.store(prompt(9, 64)) == 64


def test_sighup_reloads_the_logging_and_the_holds(start, file, start_engine):
    daemon = start(hold_seconds=3600)
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 4))
    engine.kv.match(prompt(1, 4))
    assert re.match(r"\d{4}-\d\d-\d\dT[\d:.]+\+00:00 [A-Z]+ ucmd: ", daemon.log())
    file.change(log_format="json", hold_seconds=0.1)
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in daemon.log() and daemon.dram()["holds"] == 0)
    line = json.loads(daemon.log().splitlines()[-1])
    assert (line["level"], line["message"]) == (
        "info",
        "reloaded: hold_seconds: 3600 to 0.1; log_format: auto to json",
    )
    file.reload(daemon, log_format="journal")
    assert daemon.log().splitlines()[-1].startswith("<6>reloaded")
    before = daemon.log()
    file.reload(daemon, log_level="warning")
    assert daemon.log() == before


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"dram": "lots"}, "'lots' is not a size"),
        ({"dram": "900T"}, "cannot allocate"),
        ({"dram": "1K"}, "less than one page"),
        ({"drma": "1G"}, "did you mean 'dram'"),
        ({"page_size": "64K", "policy": "arc"}, "page_size and policy takes a restart"),
        ({"ssd": ["/nowhere/at/all:1G"]}, "cannot use /nowhere/at/all: No such file"),
        ({"max_age": 0}, "leave it out for no limit"),
    ],
)
def test_a_bad_file_changes_nothing(start, file, start_engine, drive, bad, cause):
    daemon = start(ssd=[f"{drive}:8M"])
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 64))
    file.change(**{"dram": "2M", "ssd": None, "quota": ["a:1%"]} | bad)
    done = daemon.ctl("reload")
    assert done.returncode == 1
    assert cause in done.stderr
    stats = daemon.stats()
    assert (stats["dram"]["capacity_bytes"], stats["quotas"]) == (16 * MIB, {})
    assert (len(stats["ssd"]["drives"]), engine.load(prompt(1, 64))) == (1, 64)


def test_a_flag_wins_and_a_daemon_with_no_file_says_so(start, file, daemon):
    assert "started with no --config" in daemon.ctl("reload").stderr
    flagged = start("--dram", "8M")
    assert flagged.ctl("reload").stdout.splitlines() == [
        "Nothing has changed.",
        "Note: the flag --dram wins over the file.",
    ]


def test_only_a_person_is_asked_before_blocks_are_lost(start, file, start_engine):
    daemon = start()
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 64))
    file.change(dram="1M")
    for command in (["reload"], ["purge", "--all"], ["purge", "--salt", "x"], ["purge", "model"]):
        status, shown = on_a_terminal([*UCMCTL, *command, "--socket", daemon.socket], "n\n")
        assert (status, engine.peek(prompt(1, 64))) == (1, 64)
        assert re.search(r"This removes .*Go on\?", shown, re.DOTALL)
    assert "Would change dram" in daemon.ctl("reload", "--dry-run").stdout
    assert on_a_terminal([*UCMCTL, "reload", "--socket", daemon.socket], "y\n")[0] == 0
    assert engine.peek(prompt(1, 64)) == 16
    assert "This removes the blocks of every model: 1 MiB" in daemon.ctl("purge", "--all").stderr
    assert engine.peek(prompt(1, 64)) == 0
