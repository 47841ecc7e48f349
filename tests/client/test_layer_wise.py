"""Loads that go layer by layer."""

import signal

import numpy as np
import pytest

from support.daemon import eventually
from support.engine import POISON, prompt
from support.splits import Model
from ucmd import Client

DEEP = Model(layers=32, heads=8, width=512)  # 2 MiB.


def begin(engine, keys, ids=None):
    (rank,) = engine.ranks.values()
    ids = engine.ids(len(keys)) if ids is None else ids
    return rank, ids, engine.kv.load(keys, [ids] * len(engine.model.windows), layer_wise=True)


@pytest.mark.parametrize("writer", [(1, 1), (2, 2)])
def test_each_layer_is_in_place_when_its_wait_returns(daemon, start_split, writer):
    model, keys = Model(layers=8, windows=(None, 3)), prompt(1, 16)
    start_split(daemon, *writer, model).store(keys)
    rank, ids, transfer = begin(start_split(daemon, 1, 1, model), keys)
    assert transfer.wait_granted()
    for layer in range(8):
        assert transfer.wait_layer(layer) == 16
        assert rank.holds(keys, ids, [layer])
    assert transfer.wait_layer(1000) == transfer.wait() == 16
    eventually(lambda: daemon.dram()["held_bytes"] == 0)
    assert daemon.stats()["traffic"]["loaded_blocks"] == 16 + 3


@pytest.fixture
def deep(start_daemon, start_split):
    daemon = start_daemon(dram="512M")
    engine = start_split(daemon, 1, 1, DEEP, blocks=60)
    keys = prompt(1, 60)
    assert engine.store(keys) == 60
    return daemon, engine, keys


def caught_midway(engine, keys, then):
    """Calls `then(transfer)` once layer 0 is in place and the last one has not begun to arrive."""
    (rank,) = engine.ranks.values()
    for _ in range(50):  # This thread may lose its core for a whole load.
        rank.buffer[:] = POISON
        _, ids, transfer = begin(engine, keys)
        assert transfer.wait_layer(0) == len(keys)
        first = rank.tensors[0][0][ids, -1, -1].copy()
        if (rank.tensors[0][-1][ids[0], 0] == POISON).all():
            then(transfer)
            assert np.array_equal(first, DEEP.truth(keys)[:, 0, -1, -1])
            assert transfer.wait() == len(keys)
            return rank.holds(keys, ids)
        transfer.wait()
    return False


def test_layer_0_can_be_used_while_later_layers_are_still_arriving(deep):
    _, engine, keys = deep
    assert caught_midway(engine, keys, lambda transfer: None)


def test_a_load_that_has_begun_outlives_the_daemon(deep):
    daemon, engine, keys = deep
    assert caught_midway(engine, keys, lambda _: daemon.process.send_signal(signal.SIGKILL))
    daemon.process.wait()
    eventually(lambda: not engine.client.connected)
    _, _, transfer = begin(engine, keys)
    assert (transfer.wait_granted(), transfer.wait_layer(0)) == (False, 0)


def test_a_load_that_has_begun_is_not_cancelled(deep):
    _, engine, keys = deep
    assert caught_midway(engine, keys, lambda transfer: transfer.cancel())


def test_loads_that_follow_each_other_arrive_together(deep):
    _, engine, keys = deep
    (rank,) = engine.ranks.values()
    for _ in range(50):
        rank.buffer[:] = POISON
        first, second = (begin(engine, keys[at : at + 30], range(at, at + 30))[2] for at in (0, 30))
        second.wait_layer(0)
        overlapped = (rank.tensors[0][-1][0, 0] == POISON).all()
        assert (first.wait(), second.wait()) == (30, 30)
        if overlapped:
            break
    assert overlapped
    assert rank.holds(keys, range(60))


def test_it_passes_the_ordinary_loads_that_are_ahead_of_it(deep):
    _, engine, keys = deep
    (rank,) = engine.ranks.values()
    rank.buffer[:] = POISON
    ahead = [engine.kv.load(keys[:50], range(50)) for _ in range(40)]
    transfer = begin(engine, keys[50:], range(50, 60))[2]
    assert transfer.wait_granted()
    assert not ahead[-1].done()
    assert [each.wait() for each in (transfer, *ahead)] == [10] + [50] * 40
    assert rank.holds(keys, range(60))


def test_the_later_of_two_loads_into_one_block_wins(daemon, start_split):
    engine, ids = start_split(daemon, 1, 1, Model(layers=16)), range(16)
    for seed in (1, 2):
        engine.store(prompt(seed, 16))
    for first, second in [(True, True), (True, False), (False, True)] * 10:
        for seed, layer_wise in ((1, first), (2, second)):
            transfer = engine.kv.load(prompt(seed, 16), ids, layer_wise=layer_wise)
        transfer.wait()
        assert engine.ranks["stage 0 rank 0"].holds(prompt(2, 16), ids)


def test_a_prefix_that_dram_cannot_grant_at_once_loads_as_ever(start_daemon, start_split, drive):
    daemon = start_daemon("--ssd", f"{drive}:256M", dram="32M")
    engine = start_split(daemon, 1, 1, DEEP)

    def outcome(keys):
        rank, ids, transfer = begin(engine, keys)
        granted, count = transfer.wait_granted(), transfer.wait_layer(0)
        assert granted or transfer.done()
        assert transfer.wait() == count
        assert rank.holds(keys[:count], ids[:count])
        return granted, count

    engine.store(prompt(1, 8), durable=True)
    assert outcome(prompt(1, 4)) == (True, 4)
    assert outcome(prompt(1, 5)) == (False, 5)  # Over a client's quarter of DRAM.
    engine.store(prompt(2, 2), durable=True)
    assert outcome(prompt(2, 3)) == (False, 2)
    daemon.flush()
    daemon.end()
    daemon.start()
    eventually(lambda: engine.kv.locate(prompt(1, 3)) == ["ssd"] * 3)
    assert outcome(prompt(1, 3)) == (False, 3)
    eventually(lambda: daemon.dram()["held_bytes"] == 0)


def test_a_stopped_daemon_costs_one_timeout(daemon):
    with Client(daemon.socket, timeout=2) as client:
        kv = client.register("model@1", [np.zeros((4, 64), np.uint8)])
        kv.store(keys := prompt(1, 4), range(4)).wait()
        with daemon.stopped():
            transfer = kv.load(keys, range(4), layer_wise=True)
            with pytest.raises(TimeoutError):
                transfer.wait_layer(0, 0.01)
            assert (transfer.wait_granted(5), transfer.wait_layer(0, 5)) == (False, 0)
    eventually(lambda: daemon.dram()["held_bytes"] == 0)


def test_bad_layers_are_refused(daemon):
    tensors = [np.zeros((4, 64), np.uint8) for _ in range(2)]
    with Client(daemon.socket) as client:
        for layers, cause in [([0], "2 tensors, but 1 layers"), ([0, -1], "cannot be -1")]:
            with pytest.raises(ValueError, match=cause):
                client.register("model@1", tensors, layers=layers)
        transfer = client.register("model@1", tensors).load(prompt(1, 1), [0])
        with pytest.raises(ValueError, match="no layer -1"):
            transfer.wait_layer(-1)
