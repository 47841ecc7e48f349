"""A purge leaves no byte of its namespaces in the arena, and harms no other."""

import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import raw_client
from support.daemon import eventually, stop_process
from support.engine import prompt
from support.raw_client import RawClient, request
from support.stores import Directory, await_serving
from ucmd import Client, _native
from ucmd.ipc.wire import control

PAGE = 16 << 10
SECRET = b"a secret prompt."


def arena_of(daemon, part="arena"):
    (path,) = (path for path in daemon.segments() if part in path.name)
    return path.read_bytes()


def secret_model(client, pages=1):
    block = np.frombuffer(SECRET * (pages * PAGE // len(SECRET)), np.uint8)
    return client.register("secret", [block.reshape(1, -1).copy()])


def store_secrets(daemon, blocks, pages=1):
    with Client(daemon.socket, required=True, timeout=60) as client:
        assert secret_model(client, pages).store(prompt(1, blocks), [0] * blocks).wait() == blocks


@pytest.fixture
def daemon(start_daemon):
    """Every page of it has held a secret."""
    daemon = start_daemon("--policy", "lru", "--page-size", PAGE, dram="16M")
    store_secrets(daemon, 1024)
    assert arena_of(daemon).count(SECRET) == (16 << 20) // len(SECRET)
    return daemon


@pytest.mark.parametrize("restart", [False, True], ids=["running", "adopted"])
def test_entries_free_pages_and_slack_are_erased(daemon, start_engine, restart):
    kept, gone = (
        start_engine(daemon.socket, blocks=64, block_bytes=100, model=name, timeout=60)
        for name in "ab"
    )
    assert (kept.store(prompt(2, 64)), gone.store(prompt(3, 64))) == (64, 64)
    digests = [
        bytes.fromhex(s["digest"]) for s in daemon.stats()["namespaces"] if s["model"] == "b"
    ]
    control.ask(daemon.socket, "purge", 60, namespaces=digests, erase=False)
    assert arena_of(daemon).count(SECRET) > 1023 * PAGE // len(SECRET)
    if restart:
        daemon.crash_and_restart()
        eventually(lambda: kept.peek(prompt(2, 64)))
    assert daemon.ctl("purge", "secret").returncode == 0
    assert SECRET not in arena_of(daemon)
    assert prompt(1, 1)[0] not in arena_of(daemon, "table")
    assert kept.load(prompt(2, 64)) == 64


def test_what_an_evicted_model_left_can_be_erased(daemon, start_engine):
    other = start_engine(daemon.socket, blocks=1024, block_bytes=100, timeout=60)
    assert other.store(prompt(2, 1024)) == 1024
    assert daemon.ctl("purge", "secret").returncode == 1
    assert daemon.ctl("purge", "--erase-only").returncode == 0
    assert SECRET not in arena_of(daemon)
    assert other.load(prompt(2, 1024)) == 1024


def test_engines_go_on_through_purges(daemon, start_engine):
    engine = start_engine(daemon.socket, blocks=64, block_bytes=3 * PAGE + 100, timeout=60)
    done = threading.Event()

    def serve():
        for seed in range(10, 100_000):
            assert engine.store(prompt(seed, 8)) == 8
            engine.load(prompt(seed, 8))
            if done.is_set():
                return

    with ThreadPoolExecutor(1) as thread, Client(daemon.socket, timeout=60) as client:
        serving, kv = thread.submit(serve), secret_model(client, 2)
        try:
            for seed in range(5):
                assert kv.store(prompt(seed, 100), [0] * 100).wait() == 100
                spaces = daemon.stats()["namespaces"]
                digests = [bytes.fromhex(s["digest"]) for s in spaces if s["model"] == "secret"]
                control.ask(daemon.socket, "purge", 60, namespaces=digests)
                assert SECRET not in arena_of(daemon)
        finally:
            done.set()
        serving.result()


@contextlib.contextmanager
def stuck_in_a_store(daemon):
    """A client that has reserved a page, and neither fills nor commits it."""
    with contextlib.closing(RawClient(daemon.socket)) as raw:
        raw.send(
            request(raw_client.OPEN, raw_client.NAMESPACE), request(raw_client.RESERVE, b"k" * 16)
        )
        eventually(lambda: daemon.dram()["held_bytes"] == PAGE)
        yield raw


def test_a_pinned_page_is_not_zeroed_and_its_holder_is_named(daemon):
    with stuck_in_a_store(daemon):
        (client,) = daemon.stats()["clients"]
        result = daemon.ctl("purge", "--all")
        assert result.returncode == 1
        assert f"client {client['id']} (" in result.stderr
        assert arena_of(daemon).count(SECRET) == PAGE // len(SECRET)
    assert daemon.ctl("purge", "--erase-only").returncode == 0
    assert SECRET not in arena_of(daemon)


def test_a_purge_waits_for_a_store_and_lets_it_publish_nothing(daemon):
    with stuck_in_a_store(daemon) as raw, ThreadPoolExecutor(1) as thread:
        purge = thread.submit(control.ask, daemon.socket, "purge", 60)
        eventually(lambda: arena_of(daemon).count(SECRET) == PAGE // len(SECRET))
        assert not purge.done()
        raw.send(request(raw_client.COMMIT))
        purge.result()
    assert daemon.dram()["blocks"] == 0
    assert not arena_of(daemon).strip(b"\0")


def test_a_crash_in_a_purge_brings_no_block_back(start_daemon, start_engine):
    daemon = start_daemon("--page-size", "4K", dram="400M")
    engine, count = start_engine(daemon.socket, blocks=1, block_bytes=64, timeout=60), 100_000
    assert engine.kv.store(prompt(1, count), [0] * count).wait() == count
    with control.connect([daemon.socket], 60) as connection:
        control.send(connection, {"protocol": _native.PROTOCOL_VERSION, "op": "purge"})
        deadline = time.monotonic() + 60
        while engine.peek(prompt(1, 1)):  # The head is the first to go.
            assert time.monotonic() < deadline
        daemon.crash_and_restart()
    assert daemon.dram()["blocks"] == 0
    assert "adopted" in daemon.log()


def test_a_purge_of_one_model_strands_no_question_of_another_to_a_store(
    start_daemon, start_engine, directory
):
    store, keys = Directory(directory).start(), prompt(1, 20)
    first, second = (start_daemon("--store", store.url, "--store-wait", "5") for _ in range(2))
    assert start_engine(first.socket, timeout=60).store(keys) == 20
    first.flush()
    await_serving(second)
    engine, (worker,) = start_engine(second.socket, timeout=60), second.workers()
    stop_process(worker.pid)
    assert not engine.kv.fetch(keys, wait=False)
    second.stats()  # By now the question has been put.
    control.ask(second.socket, "purge", 60, namespaces=[bytes(16)], erase=False)
    worker.send_signal(signal.SIGCONT)
    eventually(lambda: engine.kv.fetch(keys) and engine.peek(keys) == 20)
