"""Namespaces end: private ones with their last client, and others once there are too many."""

import json
import signal
import time

import numpy as np
import pytest

from support.daemon import eventually
from support.engine import prompt
from support.stores import Directory, await_serving
from ucmd import Client
from ucmd.ipc.wire import control

KEYS = prompt(1, 20)
PRIVATE = f"llama@private:{'5e' * 16}.1"


def test_private_blocks_stay_in_memory(start_daemon, start_engine, directory, drive):
    store = Directory(directory).start()
    daemon = start_daemon("--store", store.url, "--ssd", f"{drive}:16M")
    await_serving(daemon)
    private = start_engine(daemon.socket, model=PRIVATE)
    assert private.store(KEYS) == 20
    assert start_engine(daemon.socket, model="llama@private:v1").store(KEYS[:3]) == 3
    assert daemon.flush()["blocks"] == len(store.files()) == 3
    assert private.load(KEYS) == 20


def models(daemon):
    return [space["model"] for space in control.ask(daemon.socket, "namespaces", 60)["namespaces"]]


def test_private_blocks_go_with_their_last_client(daemon, start_engine):
    first, second, public = (
        start_engine(daemon.socket, model=model) for model in (PRIVATE, PRIVATE, "llama@1")
    )
    other = start_engine(daemon.socket, model=PRIVATE.replace(".1", ".2"))
    assert [each.store(KEYS) for each in (first, second, public, other)] == [20] * 4
    for engine in (first, public, other):
        engine.client.close()
    eventually(lambda: models(daemon) == [PRIVATE, "llama@1"], 20)
    assert (daemon.dram()["blocks"], second.load(KEYS)) == (40, 20)


def test_a_private_engine_keeps_its_blocks_across_a_restart_of_the_daemon(daemon, start_engine):
    engine = start_engine(daemon.socket, model=PRIVATE)
    assert engine.store(KEYS) == 20
    daemon.crash_and_restart()
    eventually(lambda: engine.peek(KEYS) == 20)
    assert engine.load(KEYS) == 20
    assert daemon.stats()["namespaces"][0]["private"]


def test_private_blocks_go_if_their_engine_ended_while_no_daemon_ran(daemon, start_engine):
    engine = start_engine(daemon.socket, model=PRIVATE)
    assert engine.store(KEYS) == 20
    daemon.end(signal.SIGKILL)
    engine.client.close()
    assert daemon.start().dram()["blocks"] == 20
    eventually(lambda: daemon.dram()["blocks"] == 0, 30)


def flood(client, count, first=0):
    """Each has a description as long as a real engine's, and one block."""
    tensors, facts = [np.zeros((1, 64), np.uint8)], {"config": "x" * 8000}
    caches = [client.register(f"run@{first + n}", tensors, facts=facts) for n in range(count)]
    assert sum(kv.store(KEYS[:1], [0]).wait() for kv in caches) == count
    return caches


@pytest.mark.parametrize("attached", [False, True], ids=["gone", "attached"])
def test_a_flood_of_namespaces_costs_no_model_its_blocks(
    start_daemon, start_engine, cleanups, drive, attached
):
    daemon = start_daemon("--ssd", f"{drive}:64M", dram="128M")
    restarting, early, late = (
        start_engine(daemon.socket, model=model, timeout=60) for model in ("a@1", "b@1", "c@1")
    )
    assert (restarting.store(KEYS), early.store(KEYS)) == (20, 20)
    restarting.client.close()
    client = cleanups.enter_context(Client(daemon.socket, timeout=60))
    caches = flood(client, 4000)
    daemon.flush()
    if not attached:
        client.close()
        eventually(lambda: daemon.dram()["blocks"] == daemon.ssd()["blocks"] <= 1024 + 40, 30)
        assert {"a@1", "run@3999"} < set(left := models(daemon))
        assert len(left) <= 1024 + 2
    assert late.store(KEYS) == 20

    stats = daemon.stats()
    assert len(json.dumps(stats)) < 1 << 20
    assert {"b@1", "c@1"} < {space["model"] for space in stats["namespaces"]}
    parts = [*stats["namespaces"], stats["unlisted_namespaces"]]
    assert sum(part["entries"] for part in parts) == stats["dram"]["blocks"]
    assert f"{stats['unlisted_namespaces']['count']:,} more" in daemon.ctl("ls").stdout
    assert daemon.ctl("purge", "run@3900").returncode == 0  # It is not among those listed.

    del caches
    spaces = control.ask(daemon.crash_and_restart().socket, "namespaces", 60)["namespaces"]
    in_dram = {space["model"]: space["entries"] for space in spaces}
    assert [in_dram[model] for model in ("a@1", "b@1", "c@1")] == [20] * 3
    if attached:  # The drive had them all, and it opens whole.
        eventually(lambda: len(models(daemon)) == 4002, 30)
        time.sleep(1)
        assert len(models(daemon)) == 4002
        assert "and 3,999 from SSD" in daemon.ctl("purge", "run", "--all-matches").stdout


def test_a_small_model_that_comes_back_regains_its_warm_restart(daemon, start_engine):
    small = start_engine(daemon.socket, block_bytes=16)
    assert small.store(KEYS[:1]) == 1
    small.client.close()
    with Client(daemon.socket, timeout=60) as client:
        flood(client, 300)
    eventually(lambda: not daemon.stats()["clients"])
    back = start_engine(daemon.socket, block_bytes=16)
    assert back.peek(KEYS) == 1
    daemon.crash_and_restart()
    assert "model@1" in models(daemon)
    eventually(lambda: back.peek(KEYS) == 1)
