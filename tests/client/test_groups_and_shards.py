"""The window rule, and models that are split over several workers."""

import itertools
import pickle

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.daemon import eventually
from support.engine import POISON, Pool, prompt
from ucmd import Client, Namespace, block_layout

BLOCKS = 12
WINDOWS = (None, 3, 1)
_seeds = itertools.count(1)


@pytest.fixture
def client(daemon):
    with Client(daemon.socket, required=True) as client:
        yield client


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    stored=st.integers(0, BLOCKS),
    absent=st.lists(st.sets(st.integers(0, BLOCKS - 1)), min_size=2, max_size=2),
    start=st.integers(0, 4),
    limit=st.none() | st.integers(0, BLOCKS),
)
def test_a_length_is_usable_when_every_groups_window_is_present(
    client, stored, absent, start, limit
):
    pools = [Pool(BLOCKS, size) for size in (400, 20_000, 64)]
    kv = client.register("hybrid", [pool.tensors for pool in pools], windows=WINDOWS)
    keys = prompt(next(_seeds), BLOCKS)
    present = [set(range(stored)) - gaps for gaps in (set(), *absent)]
    for pool in pools:
        pool.fill(keys, slice(None))
    ids = [[block if block in have else None for block in range(stored)] for have in present]
    assert kv.store(keys[:stored], ids).wait() == stored

    def windows_of(length):
        return [range(max(start, length - (window or length)), length) for window in WINDOWS]

    expected = [
        length
        for length in range(start + 1, (BLOCKS if limit is None else limit) + 1)
        if all(
            set(window) <= have for window, have in zip(windows_of(length), present, strict=True)
        )
    ]
    match = kv.match(keys, start=start, limit=limit)
    assert list(match.lengths) == expected
    assert match.longest == max(expected, default=start)

    for pool in pools:
        pool.poison()
    wanted = keys[start:limit]
    loaded = kv.load(wanted, [range(start, start + len(wanted))] * 3).wait()
    assert loaded == match.longest - start
    for pool, window in zip(pools, windows_of(match.longest), strict=True):
        assert pool.holds([keys[block] for block in window], list(window))
        assert (pool.read([b for b in range(BLOCKS) if b not in window]) == POISON).all()


def test_a_load_needs_block_ids_for_its_window_only(client):
    pools = [Pool(BLOCKS, 400), Pool(BLOCKS, 400)]
    kv = client.register("hybrid", [pool.tensors for pool in pools], windows=(None, 2))
    keys = prompt(1, 4)
    kv.store(keys, [range(4), range(4)]).wait()
    assert kv.load(keys, [range(4), [None, None, 0, 1]]).wait() == 4
    with pytest.raises(TypeError, match="position 2"):
        kv.load(keys, [range(4), [None, None, None, 1]])
    with pytest.raises(ValueError, match="a list for each of the 2 groups"):
        kv.load(keys, range(4))


def _pipeline_stages(client):
    """The second stage has larger blocks, and alone has the recurrent group."""
    first, second, state = Pool(40, 60_000), Pool(40, 80_000), Pool(40, 400)
    shards = {
        "stage 0": [block_layout(first.tensors), None],
        "stage 1": [block_layout(second.tensors), block_layout(state.tensors)],
    }
    namespace = pickle.loads(pickle.dumps(Namespace("model", 16, shards, windows=(None, 1))))
    return (
        client.open(namespace),
        (client.open(namespace, [first.tensors, []], "stage 0"), first),
        (client.open(namespace, [second.tensors, state.tensors], "stage 1"), second),
    )


def test_a_block_hits_only_once_every_shard_has_it(client):
    scheduler, *workers = _pipeline_stages(client)
    keys = prompt(1, 10)
    for (kv, pool), count, hit in zip(workers, (10, 7), (0, 7), strict=True):
        pool.fill(keys, slice(10))
        assert kv.store(keys[:count], [range(count)] * 2).wait() == count
        assert scheduler.lookup(keys) == hit
    for kv, pool in workers:
        pool.poison()
        assert kv.load(keys[:7], [range(7)] * 2).wait() == 7
        assert pool.holds(keys[:7], slice(7))
    with pytest.raises(ValueError, match="only look up"):
        scheduler.load(keys, [range(10)] * 2)


def test_shards_are_held_and_evicted_together(start_daemon, start_engine):
    daemon = start_daemon("--hold-seconds", 60, dram="4M")
    pools = [Pool(20, 64 << 10), Pool(20, 64 << 10)]
    namespace = Namespace("model", 16, {name: [block_layout(pools[0].tensors)] for name in "ab"})
    keys, flooder = prompt(1, 20), start_engine(daemon.socket)
    with Client(daemon.socket) as client:
        workers = [
            client.open(namespace, pool.tensors, name)
            for pool, name in zip(pools, "ab", strict=True)
        ]
        assert [kv.store(keys, range(20)).wait() for kv in workers] == [20, 20]
        assert workers[0].lookup(keys) == 20
        assert workers[0].load(keys, range(20)).wait() == 20
        assert flooder.store(prompt(2, 64)) == 24
        assert workers[1].load(keys, range(20)).wait() == 20
    with Client(daemon.socket) as client:
        workers = [
            client.open(namespace, pool.tensors, name)
            for pool, name in zip(pools, "ab", strict=True)
        ]
        eventually(lambda: daemon.dram()["holds"] == 0)
        assert flooder.store(prompt(2, 33)) == 33
        assert [kv.load(keys, range(20)).wait() for kv in workers] == [15, 15]
