"""What one process stores, another loads."""

import pickle
import random
import threading

import numpy as np
import pytest

from support.engine import POISON, Engine, prompt


def _store(pipe, socket, seed, count, options):
    return Engine(socket, **options).store(prompt(seed, count))


def test_a_prefix_outlives_its_process_and_loads_into_a_pool_of_another_size(
    daemon, start_child, start_engine
):
    assert start_child(_store, daemon.socket, 1, 40, {"blocks": 50}).receive() == 40
    engine = start_engine(daemon.socket, blocks=333)
    assert engine.kv.lookup(prompt(1, 60)) == 40
    assert engine.load(prompt(1, 40)) == 40
    assert engine.kv.lookup(prompt(2, 60)) == 0


def test_two_models_with_different_block_sizes_share_one_arena(start_daemon, start_engine):
    daemon = start_daemon(dram="16M")
    small = start_engine(daemon.socket, blocks=100, block_bytes=20_004, model="small")
    large = start_engine(daemon.socket, blocks=8, block_bytes=1_002_240, model="large")
    for seed in range(30):
        assert small.store(prompt(seed, 37 + seed)) == 37 + seed
        assert large.store(prompt(seed, 3)) == 3
        assert small.load(prompt(seed, 100)) == 37 + seed
        assert large.load(prompt(seed, 8)) == 3
    assert daemon.dram()["evicted_blocks"] > 1000


def _churn(pipe, socket, seed):
    engine = Engine(socket, blocks=48, block_bytes=(seed % 2 + 1) * 40_000, timeout=30)
    chance = random.Random(seed)
    loaded = 0
    for _ in range(300):
        keys = prompt(chance.randrange(12), chance.randint(1, 48))
        hit = engine.kv.lookup(keys)
        assert engine.load(keys[:hit]) == hit, "the hold did not protect the hit"
        engine.store(keys)
        loaded += hit
    return loaded


def test_eight_clients_store_and_load_under_eviction(start_daemon, start_child):
    daemon = start_daemon("--hold-seconds", 60, dram="24M")
    children = [start_child(_churn, daemon.socket, seed) for seed in range(8)]
    assert all(child.receive() > 500 for child in children)
    dram = daemon.dram()
    assert dram["evicted_blocks"] > 1000
    assert dram["held_bytes"] == 0


def test_one_client_serves_many_threads(start_daemon, start_engine):
    engine = start_engine(start_daemon(dram="4M").socket, blocks=6 * 16, timeout=30)
    loaded = []

    def work(thread):
        ids = np.arange(16) + 16 * thread
        for turn in range(100):
            keys = prompt(turn % 7, 16)
            engine.pool.fill(keys, ids)
            engine.kv.store(keys, ids).wait()
            engine.pool.fill(prompt(99, 16), ids)
            hit = engine.kv.lookup(keys)
            count = engine.kv.load(keys[:hit], ids[:hit]).wait()
            loaded.append(count if engine.pool.holds(keys[:count], ids[:count]) else -1)

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(loaded) == 600
    assert min(loaded) >= 0
    assert sum(loaded) > 1000
    assert engine.client.faults == {}


def test_a_load_stops_at_a_miss_and_leaves_the_later_blocks_alone(daemon, start_engine):
    engine = start_engine(daemon.socket)
    keys = prompt(1, 20)
    engine.store(keys[:7])
    engine.store(keys[10:])
    engine.pool.poison()
    assert engine.kv.load(keys, range(20)).wait() == 7
    assert engine.pool.holds(keys[:7], slice(7))
    assert (engine.pool.read(slice(7, None)) == POISON).all()


def test_an_entry_keeps_its_first_bytes(daemon, start_engine):
    engine = start_engine(daemon.socket)
    keys = prompt(1, 5)
    engine.store(keys)
    engine.pool.poison()
    assert engine.kv.store(keys, range(5)).wait() == 5
    assert engine.load(keys) == 5
    assert daemon.dram()["blocks"] == 5


@pytest.mark.parametrize("length", [16, 17, 32, 45])
def test_engines_keys_may_differ_in_their_last_byte_alone(daemon, start_engine, length):
    engine = start_engine(daemon.socket)
    keys = [bytes(length - 1) + bytes([number]) for number in range(30)]
    assert engine.store(keys[:20]) == 20
    assert engine.kv.lookup(keys) == 20
    assert engine.load(tuple(keys)) == 20
    assert engine.kv.lookup([key + b"\0" for key in keys]) == 0


def test_hashes_and_a_list_of_them_are_the_same_keys(daemon, start_engine):
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 9))
    assert engine.load(list(prompt(1, 9))) == 9
    assert engine.load(pickle.loads(pickle.dumps(prompt(1, 9)))) == 9


def test_a_lookup_may_be_longer_than_a_ring(start_daemon, start_engine):
    daemon = start_daemon("--page-size", "4K", dram="128M")
    engine = start_engine(daemon.socket, blocks=30_000, block_bytes=64)
    keys = prompt(1, 50_000)
    assert engine.store(keys[:30_000]) == 30_000
    assert engine.kv.lookup(keys) == 30_000
    assert engine.load(keys[:30_000]) == 30_000


def test_arguments_are_read_at_the_call(daemon, start_engine):
    engine = start_engine(daemon.socket)
    keys, ids = list(prompt(1, 8)), np.arange(8)
    engine.pool.fill(keys, ids)
    with daemon.stopped():
        transfer = engine.kv.store(keys, ids)
        keys.reverse()
        ids[:] = 0
    assert transfer.wait() == 8
    assert engine.load(prompt(1, 8)) == 8


def test_closing_finishes_a_store_that_nobody_waits_for(daemon, start_engine):
    writer = start_engine(daemon.socket, blocks=512)
    keys = prompt(1, 512)
    writer.pool.fill(keys, slice(None))
    writer.kv.store(keys, range(512))
    writer.client.close()
    assert writer.kv.lookup(keys) == 0
    assert writer.kv.store(keys, range(512)).wait() == 0
    assert start_engine(daemon.socket, blocks=512).load(keys) == 512


def test_nothing_at_all_can_be_looked_up_stored_and_loaded(daemon, start_engine):
    kv = start_engine(daemon.socket).kv
    assert (kv.lookup([]), kv.store([], []).wait(), kv.load([], []).wait()) == (0, 0, 0)
