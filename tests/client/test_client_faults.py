"""Clients that die, stop, fork and cancel."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from support.child import tell
from support.daemon import eventually, run
from support.engine import POISON, Engine, prompt
from support.mid_copy import (
    BLOCK_BYTES,
    BLOCKS,
    numbered_prompt,
    pause_in_mid_copy,
    store_until_told,
)


@pytest.mark.parametrize("fork", [False, True], ids=["alone", "with a forked child alive"])
def test_a_writer_killed_half_way_leaves_whole_blocks_and_no_pages(
    daemon, start_child, start_engine, cleanups, fork
):
    writer = start_child(store_until_told, daemon.socket, fork)
    if forked := writer.receive():
        cleanups.callback(os.kill, forked, signal.SIGKILL)
    writer.resume()
    pause_in_mid_copy(writer, daemon)
    whole_prompts, committed = divmod(daemon.stats()["traffic"]["stored_blocks"], BLOCKS)
    os.kill(writer.pid, signal.SIGKILL)
    os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WNOWAIT)
    eventually(lambda: daemon.stats()["clients"] == [], 1)
    dram = daemon.dram()
    assert (dram["held_bytes"], dram["used_bytes"]) == (0, dram["blocks"] * BLOCK_BYTES)
    reader = start_engine(daemon.socket, blocks=BLOCKS, block_bytes=BLOCK_BYTES)
    assert reader.load(numbered_prompt(whole_prompts)) == committed


def test_a_stopped_writer_starves_nobody_and_its_late_commit_is_discarded(
    daemon, start_child, start_engine
):
    writer = start_child(store_until_told, daemon.socket)
    writer.receive()
    writer.resume()
    pause_in_mid_copy(writer, daemon)
    committed = daemon.stats()["traffic"]["stored_blocks"] % BLOCKS
    held = daemon.dram()["held_bytes"]
    other = start_engine(daemon.socket, blocks=256, block_bytes=BLOCK_BYTES)
    all_the_rest = 256 - held // BLOCK_BYTES
    assert all_the_rest >= 240
    eventually(lambda: other.store(prompt(1, 256)) == all_the_rest, 20)
    assert daemon.dram()["held_bytes"] == held

    writer.resume()
    writer.unpause()
    number, count = writer.receive()
    assert count == committed
    assert other.load(prompt(1, 256)) == all_the_rest
    assert other.load(numbered_prompt(number)) == 0
    assert daemon.dram()["held_bytes"] == 0


def _load_until_told(pipe, socket):
    engine = Engine(socket, BLOCKS, BLOCK_BYTES, timeout=60, copy_threads=1)
    keys = prompt(1, BLOCKS)
    engine.store(keys)
    tell(pipe)
    for _ in range(5000):
        engine.pool.poison()
        count = engine.kv.load(keys, range(BLOCKS)).wait()
        if pipe.poll():
            untouched = (engine.pool.read(slice(count, None)) == POISON).all()
            return count, engine.pool.holds(keys[:count], slice(count)), untouched


@pytest.mark.parametrize("meanwhile", ["its blocks are evicted", "the daemon is replaced"])
def test_a_load_that_fails_half_way_reports_exactly_what_it_wrote(
    daemon, start_child, start_engine, meanwhile
):
    reader = start_child(_load_until_told, daemon.socket)
    reader.receive()
    reader.resume()
    pause_in_mid_copy(reader, daemon, "loaded_blocks")
    if meanwhile == "the daemon is replaced":
        daemon.end(signal.SIGKILL)
        daemon.start()
    other = start_engine(daemon.socket, blocks=240, block_bytes=BLOCK_BYTES)
    eventually(lambda: other.store(prompt(2, 240)) == 240, 20)
    reader.resume()
    reader.unpause()
    count, right, untouched = reader.receive()
    assert 0 < count < BLOCKS
    assert right
    assert untouched


def _idle(pipe, socket):
    engine = Engine(socket)
    tell(pipe, engine.store(prompt(1, 10)))
    return engine.load(prompt(1, 10)), engine.client.faults


def test_an_idle_or_stopped_engine_stays_attached(daemon, start_child):
    child = start_child(_idle, daemon.socket)
    assert child.receive() == 10
    (before,) = daemon.stats()["clients"]
    child.pause()
    time.sleep(11)  # Longer than any time limit of the daemon's.
    child.unpause()
    assert [client["id"] for client in daemon.stats()["clients"]] == [before["id"]]
    child.resume()
    assert child.receive() == (10, {})


def _exec(pipe, socket):
    engine = Engine(socket)
    tell(pipe, engine.client.connected)
    os.execvp("sleep", ["sleep", "30"])


def test_exec_ends_an_attachment(daemon, start_child):
    child = start_child(_exec, daemon.socket)
    assert child.receive()
    child.resume()
    eventually(lambda: daemon.stats()["clients"] == [])
    assert child.process.is_alive()


_FORKING = """
import os, sys
from support.engine import Engine, prompt

engine = Engine(sys.argv[1], blocks=256)
keys = prompt(1, 256)
engine.pool.fill(keys, slice(None))
for use in ("nothing", "close", "everything") * 3:
    inherited = engine.kv.store(keys, range(256))
    if (child := os.fork()) == 0:
        assert inherited.done() and inherited.wait() == 0
        if use == "everything":
            assert engine.store(prompt(2, 9)) == engine.load(prompt(2, 9)) == 9
        if use != "nothing":
            engine.client.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert inherited.wait() == 256
assert engine.load(keys) == 256 and engine.load(prompt(2, 9)) == 9
assert engine.client.faults == {}
"""


def _run_script(script, daemon):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    return run([sys.executable, "-W", "ignore", "-c", script, daemon.socket], env=environment)


def test_a_forked_child_leaves_its_parent_alone_and_attaches_afresh(daemon):
    finished = _run_script(_FORKING, daemon)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert daemon.log().count(" attached") == 4


_EXITING = """
import sys, threading, time
from support.engine import Engine, prompt

engine = Engine(sys.argv[1])
def work():
    for seed in range(100_000):
        engine.kv.store(prompt(seed, 64), range(64)).wait()
for _ in range(4):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
"""


def test_an_engine_exits_cleanly_with_transfers_under_way(daemon):
    for _ in range(5):
        finished = _run_script(_EXITING, daemon)
        assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize("direction", ["load", "store"])
def test_a_cancelled_transfer_waits_no_longer_for_the_daemon(daemon, start_engine, direction):
    engine = start_engine(daemon.socket, blocks=BLOCKS, block_bytes=BLOCK_BYTES, timeout=60)
    keys = prompt(1, BLOCKS)
    engine.store(keys if direction == "load" else keys[:1])
    engine.pool.fill(keys, slice(None)) if direction == "store" else engine.pool.poison()
    with daemon.stopped():
        running, queued = (getattr(engine.kv, direction)(keys, range(BLOCKS)) for _ in range(2))
        with pytest.raises(TimeoutError):
            running.wait(0.5)
        running.cancel()
        queued.cancel()
        assert (running.wait(0), queued.wait(0)) == (0, 0)
        engine.pool.poison()  # The blocks are the engine's again.
    engine.client.close()  # It waits for the late answer to be dealt with.
    assert (engine.pool.read(slice(None)) == POISON).all()
    assert daemon.dram()["held_bytes"] == 0
    assert daemon.dram()["blocks"] == (BLOCKS if direction == "load" else 1)


@pytest.mark.parametrize("direction", ["load", "store"])
def test_a_transfer_cancelled_at_any_moment_lets_go_of_its_blocks(daemon, start_engine, direction):
    engine, reader = (
        start_engine(daemon.socket, blocks=BLOCKS, block_bytes=BLOCK_BYTES // 4) for _ in range(2)
    )
    counts = set()
    for seed in range(300):
        keys = prompt(seed, BLOCKS)
        reader.store(keys) if direction == "load" else engine.pool.fill(keys, slice(None))
        transfer = getattr(engine.kv, direction)(keys, range(BLOCKS))
        time.sleep(seed % 20 * 1e-4)
        transfer.cancel()
        counts.add(count := transfer.wait())
        assert engine.pool.holds(keys[:count], slice(count))
        engine.pool.poison()
        assert reader.load(keys) >= count == transfer.wait()  # It checks the bytes.
        assert (engine.pool.read(slice(None)) == POISON).all()
        if seed >= 20 and counts - {0, BLOCKS}:
            return
    pytest.fail(f"none was caught half way: {counts}")


def _close_from_a_signal_handler(pipe, socket):
    for _ in range(30):
        engine = Engine(socket, blocks=4, block_bytes=4096)
        signal.signal(signal.SIGALRM, lambda *_, client=engine.client: client.close())
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        while engine.client.connected:
            engine.kv.store(prompt(1, 4), range(4)).wait()
    return "closed"


def test_a_signal_handler_may_close_the_client_in_any_call(daemon, start_child):
    assert start_child(_close_from_a_signal_handler, daemon.socket).receive(60) == "closed"
