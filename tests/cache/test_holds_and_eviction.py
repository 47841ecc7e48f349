"""What stays when the arena is full. These arenas have room for 64 blocks."""

import itertools
import time

import pytest

from support.daemon import eventually
from support.engine import Engine, prompt
from ucmd import _native
from ucmd.ipc.wire import control


@pytest.fixture(params=_native.policy_names())
def daemon(request, start_daemon):
    return start_daemon("--policy", request.param, "--hold-seconds", 60, dram="4M")


@pytest.mark.parametrize("chunks", ["slices", "named parents", "last first", "no parents"])
def test_a_prompt_stored_in_chunks_loses_its_tail_first(daemon, start_engine, chunks):
    engine = start_engine(daemon.socket)
    keys = prompt(1, 60)
    for start in range(0, 60, 10)[:: -1 if chunks == "last first" else 1]:
        part = keys[start : start + 10]
        if chunks == "named parents":
            engine.store(list(part), parent=keys[start - 1] if start else None)
        else:
            engine.store(list(part) if chunks == "no parents" else part)
    if chunks == "no parents":
        assert engine.peek(keys) == 60  # Which shows their order.
    assert engine.store(prompt(2, 29)) == 29
    assert engine.load(keys) == 35


def test_a_prompt_longer_than_the_arena_keeps_its_head(daemon, start_engine):
    engine = start_engine(daemon.socket, blocks=300)
    engine.store(prompt(2, 10))
    keys = prompt(1, 300)
    assert engine.store(keys) == 64
    assert engine.store(keys[64:]) == 0
    assert engine.load(keys) == 64
    assert daemon.stats()["traffic"]["declined_stores"] == 2


def test_a_block_larger_than_the_arena_evicts_nothing(daemon, start_engine):
    small = start_engine(daemon.socket)
    small.store(prompt(1, 10))
    assert start_engine(daemon.socket, blocks=1, block_bytes=5 << 20).store(prompt(1, 1)) == 0
    assert small.load(prompt(1, 10)) == 10


def test_keys_that_repeat_or_form_a_cycle_can_still_be_evicted(daemon, start_engine):
    engine = start_engine(daemon.socket)
    a, b, c = prompt(1, 3)
    assert engine.store([a, b, a, c, c]) == engine.load([c, b, a, a, b]) == 5
    assert engine.store([a], parent=c) == 1
    assert engine.store(prompt(2, 64)) == 64


def test_a_lookup_holds_its_blocks_until_they_are_loaded(daemon, start_engine):
    engine, flooder = start_engine(daemon.socket), start_engine(daemon.socket)
    keys = prompt(1, 40)
    engine.store(keys)
    assert engine.kv.lookup(keys) == engine.kv.lookup(keys) == 40
    for seed in (2, 3):  # Each lookup awaits a load of its own.
        assert flooder.store(prompt(seed, 64)) == 24
        assert engine.load(keys) == 40
    assert flooder.store(prompt(4, 64)) == 64


def _match(pipe, socket):
    return Engine(socket).kv.match(prompt(1, 40)).hold


def test_a_hold_can_be_used_by_another_process(daemon, start_engine, start_child):
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 40))
    hold = start_child(_match, daemon.socket).receive()
    eventually(lambda: len(daemon.stats()["clients"]) == 1)
    assert engine.load(prompt(1, 40)) == 40
    assert engine.store(prompt(2, 64)) == 24
    assert engine.kv.renew(hold)
    engine.kv.release(hold)
    engine.kv.release(hold)
    assert not engine.kv.renew(hold)
    assert engine.store(prompt(2, 64)) == 64


def test_a_hold_that_nobody_uses_expires_into_a_clean_miss(start_daemon, start_engine):
    daemon = start_daemon("--hold-seconds", 1, dram="4M")
    engine, flooder = start_engine(daemon.socket), start_engine(daemon.socket)
    keys = prompt(1, 40)
    engine.store(keys)
    hold = engine.kv.match(keys).hold
    for _ in range(10):
        time.sleep(0.15)
        assert engine.kv.renew(hold)
    assert engine.kv.lookup(keys) == 40
    eventually(lambda: daemon.dram()["holds"] == 0)
    assert flooder.store(prompt(2, 64)) == 64
    assert engine.load(keys) == 0


def test_stats_count_every_release_that_came_before_them(start_daemon, start_engine):
    daemon = start_daemon("--hold-seconds", 60, dram="4M")
    engine, keys = start_engine(daemon.socket), prompt(1, 60)
    assert engine.store(keys) == 60
    for _ in range(20):
        holds = [engine.kv.match(keys).hold for _ in range(400)]  # A ring takes 476 releases.
        assert daemon.dram()["holds"] == 400
        with control.connect([daemon.socket], 10) as connection:
            with daemon.stopped():  # A release has no answer, so these wait in the ring.
                for hold in holds:
                    engine.kv.release(hold)
                control.send(connection, {"op": "stats", "protocol": control.PROTOCOL_VERSION})
            assert control.receive(connection)["dram"]["holds"] == 0


def test_a_holds_id_says_nothing_of_its_neighbours(start_daemon, start_engine):
    engine = start_engine(start_daemon().socket)
    engine.store(prompt(1, 2))
    holds = sorted(engine.kv.match(prompt(1, 2)).hold for _ in range(20))
    assert min(later - earlier for earlier, later in itertools.pairwise(holds)) > 1 << 32
    assert all(map(engine.kv.renew, holds))
