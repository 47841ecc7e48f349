"""A transfer that waits for a slow drive delays no other, and a load keeps its blocks meanwhile."""

import numpy as np
import pytest

from support.daemon import eventually
from support.engine import prompt
from ucmd import Namespace, block_layout

MIB = 1 << 20
SLOW, FAST = prompt(1, 64), prompt(2, 16)  # 4 MiB on the drive, and 1 MiB in DRAM.
SLAB = {"file": "ucmd.slab"}


@pytest.fixture
def daemon(start_daemon, start_engine, faulty_drive):
    daemon = start_daemon("--ssd", f"{faulty_drive}:64M", "--hold-seconds", 1.5, dram="8M")
    writer = start_engine(daemon.socket)
    assert writer.store(SLOW) == len(SLOW)
    writer.client.close()
    daemon.end()
    return daemon.start()


@pytest.fixture
def engine(daemon, start_engine):
    engine = start_engine(daemon.socket, blocks=512)
    eventually(lambda: daemon.ssd()["blocks"] == len(SLOW))
    assert engine.store(FAST) == len(FAST)
    daemon.flush()
    return engine


def _load(engine, keys, first_id):
    return engine.kv.load(keys, range(first_id, first_id + len(keys)))


def _store(engine, keys, first_id, **options):
    ids = range(first_id, first_id + len(keys))
    engine.pool.fill(keys, ids)
    return engine.kv.store(keys, ids, **options)


def _arrived(engine, keys, first_id):
    return engine.pool.holds(keys, range(first_id, first_id + len(keys)))


def test_loads_from_dram_pass_one_that_streams_from_a_slow_drive(engine, faulty_drive):
    faulty_drive.limit(2 * MIB, on="reads", **SLAB)
    slow = _load(engine, SLOW, 0)
    assert _load(engine, FAST, 100).wait() == len(FAST)
    assert not slow.done()
    eventually(lambda: _arrived(engine, SLOW[:1], 0))
    assert _load(engine, FAST, 200).wait() == len(FAST)
    assert not slow.done()
    assert slow.wait() == len(SLOW)
    assert _arrived(engine, SLOW, 0)
    assert _arrived(engine, FAST, 100)
    assert not engine.client.faults


def test_loads_into_the_same_blocks_keep_their_order(engine, faulty_drive):
    other_view = engine.client.register("model@1", engine.pool.tensors, block_tokens=16)
    faulty_drive.hang(on="reads", **SLAB)
    slow = _load(engine, SLOW, 0)
    cancelled = _load(engine, FAST, 8)
    last = other_view.load(FAST, range(8, 24))
    assert _load(engine, FAST, 100).wait() == len(FAST)
    cancelled.cancel()
    assert cancelled.wait() == 0
    with pytest.raises(TimeoutError):
        last.wait(0.3)
    faulty_drive.heal()
    assert (slow.wait(), last.wait()) == (len(SLOW), len(FAST))
    assert _arrived(engine, FAST, 8)


def test_a_parked_load_can_be_cancelled_and_leaves_no_hold(daemon, engine, faulty_drive):
    faulty_drive.hang(on="reads", **SLAB)
    slow = _load(engine, SLOW, 0)
    eventually(lambda: daemon.dram()["holds"] == 1)
    slow.cancel()
    assert slow.wait(1) == 0
    faulty_drive.heal()
    eventually(lambda: daemon.dram()["holds"] == 0)
    assert _load(engine, FAST, 0).wait() == len(FAST)
    assert not engine.pool.read(range(16, 64)).any()


def test_waiting_loads_outlast_their_lookups_holds(daemon, engine, faulty_drive, start_engine):
    """One is parked and one queued, while other stores replace DRAM and the drive."""
    flooder, tail = start_engine(daemon.socket), prompt(1, 80)
    faulty_drive.fail(on="writes", **SLAB)  # So that what DRAM loses is gone.
    only_in_dram = prompt(3, 8)
    assert engine.store(only_in_dram) == 8
    assert engine.store(tail[64:]) == 16
    faulty_drive.limit(0.8 * MIB, on="reads", **SLAB)
    assert (engine.kv.lookup(tail), engine.kv.lookup(only_in_dram)) == (80, 8)
    parked, queued = _load(engine, tail, 0), _load(engine, only_in_dram, 0)
    for seed in range(100, 6000):
        if queued.done():
            break
        flooder.store(prompt(seed, 16), essential=True)
    assert (parked.wait(), queued.wait()) == (80, 8)
    assert _arrived(engine, tail[8:], 8)
    assert _arrived(engine, only_in_dram, 0)


def test_a_load_waits_while_the_drive_is_busy_with_another(
    daemon, engine, faulty_drive, start_engine
):
    big, small = prompt(4, 400), prompt(5, 4)
    assert engine.store(small, durable=True) + engine.store(big, durable=True) == 404
    daemon.end()
    engine = start_engine(daemon.start().socket, blocks=512, timeout=0.75)
    eventually(lambda: daemon.ssd()["blocks"] == 484)
    faulty_drive.limit(4 * MIB, on="reads", **SLAB)
    loads = [_load(engine, big, 0), _load(engine, SLOW, 400), _load(engine, small, 500)]
    assert [each.wait() for each in loads] == [400, 64, 4]
    assert _arrived(engine, big, 0)


def test_a_load_with_windows_is_parked_and_resumed(daemon, engine, faulty_drive):
    pools = [np.arange(32 << 10, dtype=np.uint32).reshape(32, -1) + group for group in range(2)]
    layouts = [block_layout([pool]) for pool in pools]
    kv = engine.client.open(
        Namespace("hybrid", 16, {"0": layouts}, (None, 4)), [[pool] for pool in pools], "0"
    )
    keys, ids, stored = prompt(6, 32), [range(32)] * 2, [pool.copy() for pool in pools]
    assert kv.store(keys, ids).wait() == 32
    daemon.end()
    daemon.start()
    eventually(lambda: engine.store(prompt(7, 4)) == 4 and daemon.ssd()["blocks"] >= 144)
    for pool in pools:
        pool[:] = 0
    faulty_drive.hang(on="reads", **SLAB)
    slow = kv.load(keys, ids)
    assert engine.load(prompt(7, 4)) == 4
    assert not slow.done()
    faulty_drive.heal()
    assert slow.wait() == 32
    assert np.array_equal(pools[0], stored[0])
    assert np.array_equal(pools[1][28:], stored[1][28:])


def test_stores_pass_a_durable_one_unless_they_continue_it(daemon, engine, faulty_drive):
    keys = prompt(8, 408)  # Three times DRAM.
    faulty_drive.hang(on="writes", **SLAB)
    durable = _store(engine, keys[:400], 0, durable=True)
    child = _store(engine, keys[400:], 400)
    _store(engine, prompt(9, 4), 500).wait()
    assert not durable.done()
    assert not child.done()
    faulty_drive.heal()
    assert durable.wait() == 400
    assert child.wait() == 8
    assert engine.kv.lookup(keys) == engine.load(keys) == 408


def test_a_durable_store_waits_for_as_long_as_the_drive_makes_progress(
    daemon, faulty_drive, start_engine
):
    engine, keys = start_engine(daemon.socket, blocks=512, timeout=0.75), prompt(8, 500)
    faulty_drive.limit(4 * MIB, on="writes", **SLAB)
    assert engine.store(keys, durable=True) == 500
    faulty_drive.heal()
    assert engine.load(keys) == 500
