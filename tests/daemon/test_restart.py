"""A new daemon adopts the arena of one that crashed or was upgraded."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import eventually
from support.engine import prompt
from support.host import after, as_root
from support.mid_copy import (
    BLOCK_BYTES,
    BLOCKS,
    numbered_prompt,
    pause_in_mid_copy,
    store_until_told,
)

KEYS = prompt(1, 20)


def _segment(daemon, kind):
    (path,) = (path for path in daemon.segments() if f"-{kind}" in path.name)
    return path


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1], ids=lambda each: each.name)
def test_every_block_hits_again_for_a_client_that_stayed(daemon, start_engine, number):
    engine = start_engine(daemon.socket)
    for seed in range(30):
        engine.store(prompt(seed, 50))
    before = [engine.peek(prompt(seed, 50)) for seed in range(30)]
    assert sum(before) == 1024
    assert daemon.end(number) == (0 if number == signal.SIGUSR1 else -number)
    daemon.start()
    eventually(lambda: engine.client.connected)
    assert [engine.load(prompt(seed, 50)) for seed in range(30)] == before
    assert daemon.stats()["namespaces"][0]["model"] == "model@1"

    for seed in range(30, 35):
        assert engine.store(prompt(seed, 50)) == 50
    assert sum(engine.load(prompt(seed, 50)) for seed in range(35)) == 1024


def test_a_writer_stopped_in_mid_copy_corrupts_nothing_when_it_continues(
    daemon, start_child, start_engine
):
    writer = start_child(store_until_told, daemon.socket)
    writer.receive()
    writer.resume()
    pause_in_mid_copy(writer, daemon)
    before = daemon.dram()
    whole_prompts, committed = divmod(daemon.stats()["traffic"]["stored_blocks"], BLOCKS)
    for _ in range(2):  # The second daemon must pass on what it set aside.
        adopted = daemon.crash_and_restart().dram()
        assert adopted["blocks"] == before["blocks"]
        assert adopted["used_bytes"] == before["used_bytes"] > before["blocks"] * BLOCK_BYTES
    other = start_engine(daemon.socket, blocks=256, block_bytes=BLOCK_BYTES)
    assert other.load(numbered_prompt(whole_prompts)) == committed
    stored = other.store(prompt(1, 256))
    assert 224 <= stored < 256

    writer.resume()
    writer.unpause()
    writer.receive()
    assert other.load(prompt(1, 256)) == stored
    eventually(lambda: other.store(prompt(1, 256)) == 256)


def test_a_crash_loop_keeps_one_arena_and_nothing_accumulates(daemon, start_engine):
    engine = start_engine(daemon.socket)
    engine.store(KEYS)
    arena = _segment(daemon, "arena")
    for _ in range(4):
        daemon.crash_and_restart()
        eventually(lambda: engine.load(KEYS) == 20)
    eventually(lambda: len(daemon.segments()) == 3)  # With the table and the client's lock.
    assert _segment(daemon, "arena") == arena
    assert daemon.dram()["used_bytes"] == 20 << 16
    daemon.end()
    assert daemon.segments() == []


def test_what_a_crash_left_unwritten_reaches_the_ssd(start_daemon, start_engine, daemon, drive):
    start_engine(daemon.socket).store(KEYS)
    daemon.end(signal.SIGKILL)
    assert start_daemon("--ssd", f"{drive}:8M", socket=daemon.socket).flush()["blocks"] == 20


def _write(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)


SPOILED = {
    "it has format 3": lambda daemon: _write(_segment(daemon, "table"), 8, b"\3"),
    "only its table is left": lambda daemon: _write(_segment(daemon, "table"), 24, b"another id"),
    "its table has no header": lambda daemon: os.truncate(_segment(daemon, "table"), 0),
    "it has been cut short": lambda daemon: os.truncate(_segment(daemon, "arena"), 4096),
    "damaged": lambda daemon: _write(
        _segment(daemon, "table"), 4096, random.Random(0).randbytes(4096)
    ),
}


@pytest.mark.parametrize("reason", SPOILED)
def test_an_arena_that_cannot_be_trusted_is_replaced(daemon, start_engine, reason):
    engine = start_engine(daemon.socket)
    engine.store(KEYS)
    engine.client.close()
    daemon.end(signal.SIGKILL)
    SPOILED[reason](daemon)
    engine = start_engine(daemon.start().socket)
    (line,) = (line for line in daemon.log().splitlines() if "discarding" in line)
    assert reason in line
    assert engine.load(KEYS) == 0
    assert engine.store(KEYS) == engine.load(KEYS) == 20
    assert _segment(daemon, "arena").stat().st_size == 64 << 20


@as_root
def test_a_restart_with_another_size_needs_no_room_for_both(
    start_daemon, start_engine, directory, cleanups
):
    shm = after("mount -t tmpfs -o size=100M tmpfs /dev/shm; echo", "--mount")
    holder = cleanups.enter_context(
        subprocess.Popen([*shm, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    holder.stdout.readline()
    options = {"prefix": ["nsenter", f"--target={holder.pid}", "--mount"]}
    old = start_daemon(socket=directory / "a.sock", **options)
    engine = start_engine(old.socket)
    engine.store(KEYS)
    old.end(signal.SIGKILL)
    new = start_daemon(dram="80M", socket=old.socket, **options)
    assert (new.dram()["backing"], new.dram()["capacity_bytes"]) == ("shm", 80 << 20)
    assert eventually(lambda: engine.store(KEYS)) == 20

    new.end()  # The engine is still there, and idle.
    shm_path = Path(f"/proc/{holder.pid}/root/dev/shm")
    eventually(lambda: (disk := os.statvfs(shm_path)).f_bfree == disk.f_blocks, 5)


def test_models_that_are_only_on_ssd_leave_room_in_the_table(start_daemon, start_engine, drive):
    daemon = start_daemon("--ssd", f"{drive}:64M", dram="2M")
    for number in range(20):  # Their descriptions are more than the table has room for.
        engine = start_engine(daemon.socket, model=f"{number:0100000}")
        assert engine.store(prompt(1, 32)) == 32
        engine.client.close()
        daemon.flush()
    start_engine(daemon.socket, model="m" * 100_000).store(prompt(1, 32))
    assert daemon.crash_and_restart().dram()["blocks"] == 32


# On SIGUSR2, the daemon gets a SIGTERM in a finalizer, whose exceptions Python prints and drops.
SWALLOWING_DAEMON = """
import signal, sys
from ucmd.daemon.main import main

class Swallow:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

signal.signal(signal.SIGUSR2, lambda *_: Swallow())
del sys.argv[1:4]
main()
"""


def test_a_stop_signal_is_not_lost_wherever_it_arrives(start_daemon, cleanups):
    daemon = start_daemon(prefix=[sys.executable, "-c", SWALLOWING_DAEMON])
    cleanups.callback(daemon.process.wait)
    cleanups.callback(daemon.process.kill)
    assert daemon.end(signal.SIGUSR2) == 0
    assert daemon.segments() == []
