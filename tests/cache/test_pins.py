"""Pins and `locate`."""

import json
import time

import pytest

from support.daemon import eventually
from support.engine import HybridEngine, prompt


def flood(engine, first=100):
    for seed in range(first, first + 12):
        for _ in range(2):
            engine.peek(prompt(seed, 32))
            engine.store(prompt(seed, 32), essential=True)


def pins(daemon, *flags):
    return json.loads(daemon.ctl("pins", "--json", *flags).stdout)


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_a_pin_outlasts_a_flood_and_a_crash_until_it_is_ended(start_daemon, start_engine, policy):
    daemon = start_daemon("--policy", policy, dram="8M")
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 16))
    assert engine.kv.pin(prompt(1, 16), seconds=600) == 16
    flood(engine)
    assert engine.kv.pin(prompt(2, 12), seconds=600) == 12  # Before it is stored.
    engine.peek(prompt(2, 12))
    assert engine.store(prompt(2, 12)) == 12
    before = pins(daemon)
    daemon.crash_and_restart()
    eventually(lambda: engine.client.connected)
    flood(engine, 200)
    assert (engine.load(prompt(1, 16)), engine.load(prompt(2, 12))) == (16, 12)
    assert [(p["id"], p["blocks"], p["model"]) for p in pins(daemon)] == [
        (p["id"], blocks, "model@1") for p, blocks in zip(before, (16, 12), strict=True)
    ]
    assert "2 pins keep 1.8 MiB, of at most 2 MiB" in daemon.ctl("stats").stdout
    assert before[0]["id"] in daemon.ctl("pins").stdout

    assert (engine.kv.unpin(prompt(1, 16)), engine.kv.unpin(prompt(1, 16))) == (True, False)
    assert "there is no pin 'f00'" in daemon.ctl("pins", "--end", "f00").stderr
    assert pins(daemon, "--end", before[1]["id"]) == []
    assert engine.store(prompt(3, 64), essential=True) == 64
    other = start_engine(daemon.socket, blocks=128, model="other")
    assert other.store(prompt(4, 128), essential=True) == 128  # All of DRAM.


def test_a_pin_expires(start_daemon, start_engine):
    daemon = start_daemon("--policy", "lru", dram="8M")
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 16))
    engine.kv.pin(prompt(1, 16), 600)
    engine.kv.pin(prompt(1, 16), 0.2)
    time.sleep(0.3)
    flood(engine)
    assert (engine.peek(prompt(1, 16)), daemon.stats()["pins"]["count"]) == (0, 0)
    for seconds in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="a pin lasts"):
            engine.kv.pin(prompt(1, 16), seconds)


def test_the_longest_pin_lasts_that_long(daemon, start_engine):
    start_engine(daemon.socket).kv.pin(prompt(1, 1), 30 * 86400)
    assert pins(daemon)[0]["seconds_left"] == pytest.approx(30 * 86400, abs=60)


def test_pins_have_only_their_share_and_count_a_block_once(start_daemon, start_engine):
    daemon = start_daemon(dram="8M")
    engine = start_engine(daemon.socket, blocks=96)
    counts = [engine.kv.pin(prompt(*each), 600) for each in ((1, 20), (1, 24), (2, 20), (3, 1))]
    assert counts == [20, 24, 8, 0]
    assert engine.store(prompt(4, 96)) == 96
    assert "Ended 3 of 3" in daemon.ctl("pins", "--end-all").stdout
    assert engine.kv.pin(prompt(3, 1), 600) == 1


def test_very_many_pins_cost_no_namespace_its_restart(start_daemon, start_engine):
    daemon = start_daemon()
    engine = start_engine(daemon.socket, block_bytes=4096)
    keys = prompt(1, 1000)
    made = sum(bool(engine.kv.pin(keys[:count], 600)) for count in range(1000, 500, -1))
    assert 100 < made < 500
    engine.store(prompt(2, 8))
    daemon.crash_and_restart()
    eventually(lambda: engine.client.connected)
    assert (engine.load(prompt(2, 8)), daemon.stats()["pins"]["count"]) == (8, made)


def test_a_pin_keeps_every_shard_and_the_last_window(start_daemon, start_engine):
    daemon = start_daemon("--policy", "lru", dram="8M")
    hybrid = HybridEngine(daemon.socket)
    with hybrid.client:
        hybrid.store(prompt(1, 20))
        assert hybrid.kv.pin(prompt(1, 20), 600) == 20
        assert hybrid.kv.pin(prompt(2, 60), 600) == 0
        flood(start_engine(daemon.socket))
        assert hybrid.load(prompt(1, 20)) == 20
        assert hybrid.kv.locate(prompt(1, 20)) == ["dram"] * 20


def test_locate_is_no_use_of_a_block(start_daemon, start_engine):
    daemon = start_daemon("--policy", "lru", dram="4M")
    engine = start_engine(daemon.socket)
    for seed in (1, 2):
        engine.store(prompt(seed, 32))
    assert engine.kv.locate(prompt(1, 40)) == ["dram"] * 32
    assert engine.kv.locate(prompt(9, 4)) == engine.kv.locate([]) == []
    assert engine.kv.prefetch(prompt(2, 40)) == 32
    engine.store(prompt(3, 32))
    assert (engine.kv.locate(prompt(1, 32)), daemon.stats()["traffic"]["lookups"]) == ([], 0)


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_prefetch_displaces_what_a_full_dram_holds(start_daemon, start_engine, drive, policy):
    daemon = start_daemon("--ssd", f"{drive}:128M", "--policy", policy, dram="8M")
    engine = start_engine(daemon.socket)
    for seed in range(6):
        engine.store(prompt(seed, 64), durable=True)
    for seed in range(6):
        flood(engine)
        assert engine.kv.prefetch(prompt(seed, 64)) == 64


def test_a_load_longer_than_dram_displaces_no_pin(start_daemon, start_engine, drive):
    daemon = start_daemon("--ssd", f"{drive}:64M", dram="8M")
    engine = start_engine(daemon.socket, blocks=400)
    assert engine.kv.pin(prompt(1, 24), 600) == 24
    assert engine.store(prompt(1, 24), durable=True) == 24
    assert engine.store(prompt(2, 400), durable=True) == 400
    assert engine.load(prompt(2, 400)) == 400
    assert engine.kv.locate(prompt(1, 24)) == ["dram"] * 24


def test_with_no_daemon_they_are_misses(directory, start_engine):
    kv, keys = start_engine(directory / "none.sock").kv, prompt(1, 4)
    assert (kv.pin(keys, 1), kv.unpin(keys), kv.locate(keys), kv.prefetch(keys)) == (
        0,
        False,
        [],
        0,
    )
