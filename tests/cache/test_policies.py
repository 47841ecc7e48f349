"""The eviction policies, on generated traces."""

import collections
import ctypes
import itertools

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import traffic
from support.child import Child
from support.engine import prompt
from support.traffic import BLOCK_BYTES, Traffic, one_after_another, unique_blocks, unlabelled
from ucmd import _native

POLICIES = _native.policy_names()
PR_SET_THP_DISABLE = 41
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def start(requests, policy, pages, history=None, decline=True):
    trace = _native.Trace()
    for each in requests:
        task = (each.get("task") or "").encode()
        sizes = each.get("block_bytes", 0), each.get("decoded_blocks", 0)
        trace.add(each.get("timestamp", 0), task, *sizes, each["hash_ids"])
    return _native.Replay(trace, policy, pages, BLOCK_BYTES, history, decline)


def hits(requests, *arguments, **options):
    """One count for each request."""
    replay, totals = start(requests, *arguments, **options), [0]
    while replay.advance(1):
        totals.append(replay.hit_blocks)
    return [after - before for before, after in itertools.pairwise(totals)]


def ratio(requests, *arguments, first=0, **options):
    requested = sum(len(each["hash_ids"]) for each in requests[first:])
    return sum(hits(requests, *arguments, **options)[first:]) / requested


def asks(*prompts, **fields):
    return [{"hash_ids": list(each), **fields} for each in prompts]


@st.composite
def small_traces(draw):
    """Prompts of few different tokens, so that they share prefixes."""
    tokens = st.lists(st.integers(0, 2), min_size=1, max_size=8).map(tuple)
    ids = collections.defaultdict(itertools.count().__next__)
    pool = draw(st.lists(tokens, min_size=3, max_size=12))
    prompts = draw(st.lists(st.sampled_from(pool), min_size=10, max_size=60))
    return asks(*([ids[each[: n + 1]] for n in range(len(each))] for each in prompts))


def plain_hits(requests, capacity, rank):
    """Inserts a whole request, then evicts the blocks of the lowest rank(request, block, depth)."""
    ranks, counts = {}, []
    for number, request in enumerate(requests):
        blocks = request["hash_ids"]
        counts.append(len(list(itertools.takewhile(ranks.__contains__, blocks))))
        ranks.update((block, rank(number, block, depth)) for depth, block in enumerate(blocks))
        while len(ranks) > capacity:
            del ranks[min(ranks, key=ranks.get)]
    return counts


@seeded
@given(small_traces(), st.integers(1, 20))
def test_lru_is_the_plain_model(requests, capacity):
    expected = plain_hits(requests, capacity, lambda number, _, depth: (number, -depth))
    assert hits(requests, "lru", capacity) == expected


@seeded
@given(small_traces(), st.integers(1, 20))
def test_opt_is_the_plain_model_and_no_policy_beats_it(requests, capacity):
    def rank(number, block, depth):
        later = (n for n in range(number + 1, len(requests)) if block in requests[n]["hash_ids"])
        return -next(later, len(requests)), -depth

    best = hits(requests, "opt", capacity)
    assert best == plain_hits(requests, capacity, rank)
    for policy in POLICIES:
        assert sum(hits(requests, policy, capacity)) <= sum(best)


def plain_arc_hits(requests, capacity):
    """ARC as published, with no tree: it may evict a block before its children."""
    once, again, once_ghosts, again_ghosts = lists = {}, {}, {}, {}
    target = total = 0
    for blocks in (request["hash_ids"] for request in requests):
        total += len(list(itertools.takewhile(lambda b: b in once or b in again, blocks)))
        for block in reversed(blocks):
            if block in once_ghosts:
                target = min(target + max(len(again_ghosts) / len(once_ghosts), 1), capacity)
            elif block in again_ghosts:
                target = max(target - max(len(once_ghosts) / len(again_ghosts), 1), 0)
            known = any(each.pop(block, False) for each in lists)
            (again if known else once)[block] = True
        while len(once) + len(again) > capacity:
            side = 0 if len(once) > target or not again else 1
            oldest = next(iter(lists[side]))
            lists[side + 2][oldest] = lists[side].pop(oldest)
        while len(once) + len(once_ghosts) > capacity:
            del once_ghosts[next(iter(once_ghosts))]
        while sum(map(len, lists)) > 2 * capacity:
            del again_ghosts[next(iter(again_ghosts))]
    return total


@pytest.mark.parametrize("capacity", [200, 1000])
def test_arc_is_within_a_point_of_the_plain_model(capacity):
    requests = Traffic().mixed(20)
    expected = plain_arc_hits(requests, capacity) / sum(len(each["hash_ids"]) for each in requests)
    assert ratio(requests, "arc", capacity) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("history", [None, 0, 4096])
def test_unless_it_may_decline_a_policy_keeps_the_last_request_whole(policy, history):
    requests = Traffic().mixed(10)
    twice = [each for request in requests for each in (request, request)]
    repeats = hits(twice, policy, 300, history, decline=False)[1::2]
    assert repeats == [len(each["hash_ids"]) for each in requests]


@pytest.mark.parametrize("policy", POLICIES)
@seeded
@given(st.lists(st.lists(st.integers(0, 30), max_size=12), max_size=150), st.sampled_from([0, 999]))
def test_ids_that_form_no_tree_leave_every_block_evictable(policy, prompts, history):
    whole = range(100, 110)
    requests = asks(*prompts, whole, whole)
    assert hits(requests, policy, 10, history, decline=False)[-1] == 10


@pytest.mark.parametrize("policy", ["lfu", "arc", "adaptive"])
def test_a_scan_does_not_displace_a_prompt_in_regular_use(policy):
    scan = (range(start, start + 10) for start in itertools.count(100, 10))
    requests = asks(range(20))
    for _ in range(100):
        requests += asks(range(20), *itertools.islice(scan, 6))
    assert hits(requests, "lru", 60)[-7] == 0
    assert hits(requests, policy, 60)[-7] == 20


@pytest.mark.parametrize("policy", ["lfu", "adaptive"])
def test_of_equally_popular_blocks_the_small_ones_stay(policy):
    small = asks(*([n] for n in range(40)), block_bytes=BLOCK_BYTES)
    large = asks(*([n] for n in range(100, 140)), block_bytes=8 * BLOCK_BYTES)
    requests = [each for pair in zip(small, large, strict=True) for each in pair] * 20
    assert hits(requests, policy, 64)[-80::2] == [1] * 40


@pytest.mark.parametrize("policy", [*POLICIES, "opt"])
def test_capacity_is_counted_in_bytes(policy):
    requests = asks(range(10), range(10), block_bytes=3 * BLOCK_BYTES - 1)
    assert hits(requests, policy, 20) == [0, 6]


def test_unicache_with_one_multi_turn_task_is_lru():
    requests = Traffic().chats(600)
    assert hits(requests, "unicache", 400) == hits(requests, "lru", 400)


def test_unicache_evicts_single_turn_output_first():
    requests = [
        *asks(range(4), task="rag"),
        *asks(range(10, 16), task="rag", decoded_blocks=4),
        *asks(range(20, 24), range(4), task="rag"),
    ]
    assert hits(requests, "lru", 10)[-1] == 0
    assert hits(requests, "unicache", 10)[-1] == 4


def test_unicache_keeps_a_task_that_is_quiet_for_a_while():
    """The agent earns far more over a round, but only the other task has a hit in every ten."""
    requests = []
    for first in range(1000, 20_000, 1000):
        requests += asks(range(50), range(50), task="agent")
        for block in range(first, first + 80, 2):
            requests += asks([100 if block % 20 == 0 else block, block + 1], task="rag")
    assert hits(requests, "unicache", 70)[-42] == 50


def mean_ratio(requests, policy, **options):
    blocks = unique_blocks(requests)
    return sum(ratio(requests, policy, blocks * n // 100, **options) for n in (1, 2, 5)) / 3


def test_on_mixed_traffic_unicache_beats_lru_and_adaptive_beats_them_all():
    requests = Traffic().mixed(60)
    ratios = {policy: mean_ratio(requests, policy) for policy in POLICIES}
    assert ratios["unicache"] > ratios["lru"]
    assert max(ratios, key=ratios.get) == "adaptive"


@pytest.mark.parametrize(
    ("kind", "count", "share"), [("chats", 4000, 0.2), ("agents", 200, 0.2), ("mixed", 60, 0.5)]
)
def test_adaptive_closes_part_of_the_gap_with_no_labels(kind, count, share):
    requests = unlabelled(getattr(Traffic(), kind)(count))
    lru, adaptive, best = (mean_ratio(requests, policy) for policy in ("lru", "adaptive", "opt"))
    assert adaptive - lru >= share * (best - lru)
    roomy = unique_blocks(requests) // 5
    assert ratio(requests, "adaptive", roomy) >= ratio(requests, "lru", roomy) - 0.005


def test_adaptive_learns_from_labels():
    """Two tasks look alike, but only one of them ever comes back."""
    prompts = [range(start, start + 8) for start in range(0, 16_000, 8)]
    requests = []
    for n in range(20, 1000):
        requests += asks(prompts[1000 + n], task="once")
        requests += asks(prompts[n], prompts[n - 20], task="twice")
    assert ratio(requests, "adaptive", 200) > 0.3 > ratio(unlabelled(requests), "adaptive", 200)


def test_adaptive_does_not_fall_off_the_cliff():
    requests = Traffic().rounds(112, 20)
    assert ratio(requests, "lru", 9522, first=112 * 10) == 0
    assert ratio(requests, "adaptive", 9522) >= 0.9 * ratio(requests, "opt", 9522)


def test_adaptive_follows_a_change_of_traffic():
    agents, chats = unlabelled(Traffic().agents(300)), unlabelled(Traffic().chats(4000))
    changed = list(one_after_another([agents, chats]))
    last = -len(chats) // 4
    fresh = ratio(chats, "adaptive", 2000, first=last)
    assert fresh > ratio(chats, "lru", 2000, first=last) + 0.04
    assert ratio(changed, "adaptive", 2000, first=last) >= fresh - 0.02


@pytest.mark.parametrize("policy", ["lfu", "arc", "adaptive"])
def test_the_history_stays_under_its_cap(policy):
    replay = start(one_after_another([Traffic().mixed(20)] * 10), policy, 2000, history=64 << 10)
    sizes = [replay.history_bytes for _ in iter(lambda: replay.advance(50), 0)]
    assert 32 << 10 < max(sizes) <= 64 << 10


def _memory_of_one_block_requests(pipe, history):
    assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0  # Huge pages round up.
    replay = start(asks(*([block] for block in range(250_000))), "adaptive", 32768, history)
    before = psutil.Process().memory_info().rss
    replay.advance(250_000)
    return psutil.Process().memory_info().rss - before


def test_the_history_takes_the_memory_that_it_counts():
    cap = 16 << 20
    children = [Child(_memory_of_one_block_requests, history) for history in (0, cap)]
    without, full = (child.receive() for child in children)
    assert 0.8 * cap < full - without < 1.15 * cap


def test_the_history_is_1_percent_of_the_arena_unless_it_is_set(start_daemon):
    assert start_daemon(dram="400M").dram()["history_limit_bytes"] == 4 << 20
    assert start_daemon("--history", "100K").dram()["history_limit_bytes"] == 100 << 10


@pytest.mark.parametrize(
    ("policy", "decline"), [("adaptive", False), ("adaptive", True), ("arc", True), ("lfu", False)]
)
def test_a_daemon_gets_the_hits_that_the_simulator_does(start_daemon, policy, decline):
    requests = Traffic().mixed(8)
    flags = "--policy", policy, *["--no-decline-stores"] * (not decline)
    daemon = start_daemon(*flags, dram=256 * BLOCK_BYTES)
    simulated = ratio(requests, policy, 256, decline=decline)
    assert traffic.replay_through(daemon.socket, requests) == pytest.approx(simulated, abs=0.01)
    assert (daemon.stats()["traffic"]["declined_stores"] > 0) == decline


def test_adaptive_learns_from_stores_that_name_no_parent(start_daemon, start_engine):
    engine = start_engine(start_daemon(dram=60 * BLOCK_BYTES).socket, block_bytes=64)
    regular, scan = list(prompt(0, 20)), itertools.count(1)

    def serve(keys):
        hit = engine.kv.lookup(keys)
        assert engine.load(keys[:hit]) == hit
        for at in range(hit, len(keys), 5):
            assert engine.store(keys[at : at + 5]) == len(keys[at : at + 5])
        return hit

    for _ in range(60):
        hit = serve(regular)
        for seed in itertools.islice(scan, 6):
            serve(list(prompt(seed, 10)))
    assert hit == 20


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_serves_the_ssd_tier_across_a_restart(start_daemon, start_engine, drive, policy):
    flags = "--ssd", f"{drive}:8M", "--policy", policy
    for seeds in (range(8), range(8, 16)):
        daemon = start_daemon(*flags, dram="2M")
        engine = start_engine(daemon.socket)
        for seed in seeds:
            assert engine.store(prompt(seed, 24), durable=True) == 24
            ssd = daemon.flush()
        # Every block on the drive is still a hit, so no prefix has lost its head before its tail.
        kept = [engine.load(prompt(seed, 24)) for seed in range(16)]
        assert sum(kept) == ssd["blocks"] > 100
        assert kept[seeds[-1]] == 24
        daemon.end()


def test_an_essential_store_is_never_declined(start_daemon, start_engine):
    daemon = start_daemon(dram=256 * BLOCK_BYTES)
    traffic.replay_through(daemon.socket, Traffic().mixed(8))
    engine = start_engine(daemon.socket, blocks=250, block_bytes=64)

    def stored(seed, **options):
        engine.kv.lookup(prompt(seed, 250))
        return engine.store(prompt(seed, 250), **options)

    assert stored(1) < 250
    assert stored(2, essential=True) == 250
