"""The cache thinks in requests, however their blocks are stored."""

import functools

import pytest

from support import traffic
from support.engine import Pool, prompt
from support.traffic import BLOCK_BYTES, Traffic
from ucmd import Client, Namespace, _native, block_layout

POLICIES = _native.policy_names()


@pytest.fixture
def small(start_daemon):
    """It has room for 64 blocks of an engine."""
    return start_daemon(dram="4M")


@pytest.fixture
def choosy(start_daemon, start_engine):
    """An engine of a full daemon that has learnt to prefer what it has to a long new prompt."""
    daemon = start_daemon(dram=256 * BLOCK_BYTES)
    traffic.replay_through(daemon.socket, Traffic().mixed(8))
    engine = start_engine(daemon.socket, blocks=250, block_bytes=64)
    engine.daemon = daemon
    return engine


def store_in_chunks(engine, keys, chunk=10, **options):
    return [engine.store(keys[at : at + chunk], **options) for at in range(0, len(keys), chunk)]


def test_a_request_is_told_what_will_be_taken_and_no_more_is_copied(choosy):
    keys, before = prompt(1, 250), choosy.daemon.stats()
    request = choosy.kv.request(keys)
    assert request.match().longest == request.present == 0
    assert 0 < (admitted := request.admitted) < 250
    assert choosy.daemon.dram()["evicted_blocks"] == before["dram"]["evicted_blocks"]

    assert sum(store_in_chunks(choosy, keys)) == admitted
    copied = choosy.daemon.stats()["traffic"]["stored_blocks"] - before["traffic"]["stored_blocks"]
    assert copied == choosy.load(keys) == admitted
    request.match()
    assert (request.present, request.admitted) == (admitted, admitted)


def test_a_plain_lookup_and_chunks_are_judged_as_one_prompt(choosy):
    keys = prompt(1, 250)
    assert choosy.kv.lookup(keys) == 0
    assert 0 < sum(store_in_chunks(choosy, keys, 2)) == choosy.load(keys) < 250


def test_a_refusal_ends_when_there_is_room(choosy):
    keys = prompt(1, 250)
    choosy.kv.lookup(keys)
    assert choosy.store(keys) < 250
    assert choosy.daemon.ctl("purge", "replay").returncode == 0
    assert choosy.store(keys) == choosy.load(keys) == 250


def test_with_room_everything_is_admitted(daemon, start_engine):
    engine, keys = start_engine(daemon.socket), prompt(1, 20)
    engine.store(keys[:5])
    request = engine.kv.request(keys)
    assert request.match(start=8).longest == 8
    assert (request.present, request.admitted) == (5, None)


def test_a_request_goes_on_without_a_daemon(directory, start_engine):
    request = start_engine(directory / "absent.sock").kv.request(prompt(1, 4))
    assert (request.match(1).longest, request.present, request.admitted) == (1, 0, None)
    request.end(reply_tokens=3)


def test_a_mistake_raises_at_the_call(daemon, start_engine):
    kv = start_engine(daemon.socket).kv
    with pytest.raises(ValueError, match="at most 64 bytes, not 66"):
        kv.request(prompt(1, 4), task="é" * 33)
    with pytest.raises(ValueError, match="cannot be negative"):
        kv.request(prompt(1, 4)).end(reply_tokens=-1)


@pytest.mark.parametrize("looked_up", [False, True])
@pytest.mark.parametrize("lost_by", ["eviction", "purge"])
def test_a_chunk_whose_prefix_is_gone_is_not_copied(small, start_engine, looked_up, lost_by):
    engine, other = start_engine(small.socket), start_engine(small.socket, model="other")
    keys = prompt(1, 40)
    if looked_up:
        engine.kv.lookup(keys)
    assert engine.store(keys[:10]) == other.store(keys[:10]) == 10
    if lost_by == "eviction":
        assert other.store(prompt(2, 64)) == 64
    else:
        assert small.ctl("purge", "model@1").returncode == 0
    blocks = small.dram()["blocks"]
    assert store_in_chunks(engine, keys[10:]) == [0, 0, 0]
    assert small.dram()["blocks"] == blocks
    assert store_in_chunks(engine, keys) == [10] * 4  # From the head it can be stored again.


def test_a_named_request_leaves_no_gap(daemon, start_engine):
    engine, keys = start_engine(daemon.socket), prompt(1, 30)
    engine.kv.request(keys).match()
    assert (engine.store(keys[:10]), engine.store(keys[20:])) == (10, 0)


def test_after_a_plain_lookup_chunks_may_come_in_any_order(daemon, start_engine):
    engine, keys = start_engine(daemon.socket), prompt(1, 30)
    engine.kv.lookup(keys)
    assert [engine.store(keys[at : at + 10]) for at in (20, 0, 10)] == [10, 10, 10]
    assert engine.load(keys) == 30


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("chunk", [3, 100])
def test_a_prompt_longer_than_the_arena_keeps_its_head(start_daemon, start_engine, policy, chunk):
    daemon = start_daemon("--policy", policy, dram="4M")
    engine, keys = start_engine(daemon.socket, blocks=300), prompt(1, 300)
    assert sum(store_in_chunks(engine, keys, chunk)) == engine.load(keys) == 64
    assert daemon.stats()["traffic"]["stored_blocks"] == 64


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("chunk", [4, 200])
def test_a_long_prompt_keeps_its_head_in_every_group(start_daemon, policy, chunk):
    daemon = start_daemon("--policy", policy, dram="4M")
    pools, keys = [Pool(200, 64 << 10), Pool(200, 64 << 10)], prompt(1, 200)
    with Client(daemon.socket) as client:
        kv = client.register("hybrid", [pool.tensors for pool in pools], windows=(2, None))
        for at in range(0, 200, chunk):
            kv.store(keys[at : at + chunk], [range(chunk)] * 2).wait()
        assert kv.lookup(keys) >= 28


def test_windows_go_with_the_blocks_that_lead_to_them(start_daemon, start_engine):
    daemon = start_daemon("--policy", "lru", dram="4M")
    pools, keys = [Pool(16, 64 << 10), Pool(16, 64 << 10)], prompt(1, 16)
    with Client(daemon.socket) as client:
        kv = client.register("hybrid", [pool.tensors for pool in pools], windows=(None, 1))
        assert kv.store(keys, [range(16), [None] * 15 + [0]]).wait() == 16
        start_engine(daemon.socket).store(prompt(2, 48))
        assert kv.lookup(keys) == 0
        assert daemon.dram()["blocks"] == 48 + 15


def test_a_late_shard_adds_nothing_that_the_others_have_lost(small, start_engine):
    pool, keys = Pool(20, 64 << 10), prompt(1, 20)
    namespace = Namespace("model", 16, {name: [block_layout(pool.tensors)] for name in "ab"})
    with Client(small.socket) as client:
        early, late = (client.open(namespace, pool.tensors, name) for name in "ab")
        early.request(keys).match()
        assert early.store(keys, range(20)).wait() == 20
        assert start_engine(small.socket).store(prompt(2, 56)) == 56
        stored = late.store(keys, range(20)).wait()
        assert 0 < stored == late.lookup(keys) <= 8


@pytest.mark.parametrize("policy", POLICIES)
def test_an_essential_prompt_outlasts_other_stores_between_its_chunks(
    start_daemon, start_engine, policy
):
    daemon = start_daemon("--policy", policy, "--hold-seconds", 60, dram="4M")
    engine, keys = start_engine(daemon.socket), prompt(1, 30)
    for seed, at in enumerate(range(0, 30, 10), 2):
        assert engine.store(keys[at : at + 10], essential=True) == 10
        assert [engine.store(prompt(10 * seed + n, 30)) for n in range(3)] == [30] * 3
    assert engine.load(keys) == 30
    assert engine.store(prompt(99, 64)) == 64  # But it never keeps a store out.


@pytest.mark.parametrize("policy", POLICIES)
def test_a_head_that_engines_serve_themselves_is_not_idle(start_daemon, start_engine, policy):
    daemon = start_daemon("--policy", policy, dram="4M")
    engine, head = start_engine(daemon.socket), prompt(1, 20)
    engine.store(head)
    for seed in range(2, 30):
        engine.kv.request(head).match(start=20)
        engine.peek(prompt(seed, 10))
        engine.store(prompt(seed, 10))
    assert engine.load(head) == 20


def test_a_request_counts_once_by_the_answer_that_it_loads(daemon, start_engine):
    engine, keys = start_engine(daemon.socket), prompt(1, 20)
    requests = [engine.kv.request(keys), *(engine.kv.request(prompt(n, 3)) for n in range(2, 102))]
    for request in requests:  # More than any short memory of lookups would hold.
        request.match(start=2)
    engine.store(keys[:12])
    engine.store(prompt(2, 3))
    for request in requests:
        engine.kv.release(request.match(start=2).hold)
    assert engine.load(keys[2:12]) == 10
    counts = daemon.stats()["traffic"]
    assert (counts["lookups"], counts["engine_blocks"]) == (101, 202)
    assert (counts["requested_blocks"], counts["hit_blocks"]) == (18 + 100, 10)
    requests[0].match(start=2)
    requests[0].end()
    assert daemon.stats()["traffic"] == counts
    assert "Engines had 202 more blocks in their own caches" in daemon.ctl("stats").stdout


def test_ranks_that_share_an_id_make_one_request(daemon, start_engine):
    for number in (0, 0, 1):
        start_engine(daemon.socket).kv.request(prompt(1, 4), id=number).match()
    assert daemon.stats()["traffic"]["lookups"] == 2


def test_an_id_that_is_used_again_names_a_new_request(daemon, start_engine):
    kv = start_engine(daemon.socket).kv
    kv.request(prompt(1, 4), id=7).match()
    kv.request(prompt(1, 6), id=7).match()  # The same one, after a preemption.
    (other := kv.request(prompt(2, 4), id=7)).match()
    other.end()
    kv.request(prompt(2, 4), id=7).match()
    assert daemon.stats()["traffic"]["lookups"] == 3


def test_an_id_is_not_mistaken_for_a_key(daemon, start_engine):
    kv, keys = start_engine(daemon.socket).kv, [(8).to_bytes(16, "little")]
    kv.request(keys, id=7).match()  # To the daemon that id is 8.
    kv.lookup(keys)
    kv.lookup(keys)
    assert daemon.stats()["traffic"]["lookups"] == 3


def test_adaptive_learns_from_the_length_of_replies(start_daemon, start_engine):
    """Prompts look alike, but only those with a short reply come back."""

    def hits(told):
        engine = start_engine(start_daemon(dram=200 * BLOCK_BYTES).socket, block_bytes=64)
        total = 0
        for n in range(20, 700):
            for seed, reply in ((1000 + n, 2000), (n, 20), (n - 20, 2000)):
                request = engine.kv.request(keys := prompt(seed, 8))
                match = request.match()
                engine.kv.release(match.hold)
                engine.kv.store(keys, range(8)).wait()
                request.end(reply_tokens=reply * told)
                total += match.longest
        return total / (680 * 8)

    assert hits(told=True) > 0.8 > hits(told=False)


@functools.cache
def _mixed():
    requests = Traffic().mixed(25)
    trace = _native.Trace()
    for each in requests:
        trace.add(each["timestamp"], each["task"].encode(), 0, 0, each["hash_ids"])
    return requests, trace


@pytest.mark.parametrize(
    ("policy", "at_once", "chunk"),
    [("adaptive", 1, 2), ("adaptive", 8, 4), ("adaptive", 32, 16), ("lru", 8, 4), ("arc", 8, 4)],
)
def test_chunks_and_concurrency_cost_few_hits_and_copies(start_daemon, policy, at_once, chunk):
    requests, trace = _mixed()
    blocks = trace.unique_blocks * 2 // 100
    simulated = _native.Replay(trace, policy, blocks, BLOCK_BYTES, None, True)
    simulated.advance(trace.requests)
    whole, chunked = (
        traffic.replay_in_chunks(
            start_daemon("--policy", policy, dram=blocks * BLOCK_BYTES).socket, requests, *pace
        )
        for pace in ((1, 1 << 20), (at_once, chunk))
    )
    assert whole.unreachable_blocks == chunked.unreachable_blocks == 0
    assert chunked.copied_blocks <= 1.5 * whole.copied_blocks
    # No cache can have the blocks that are still being computed.
    uncomputed = traffic.unbounded_hit_ratio(requests, 1, 1 << 20)
    uncomputed -= traffic.unbounded_hit_ratio(requests, at_once, chunk)
    assert chunked.hit_ratio >= simulated.hit_blocks / trace.requested_blocks - uncomputed - 0.015
