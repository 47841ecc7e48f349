"""The proxy's choice of engine, with no network."""

import json
import random
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.daemon import run
from ucmd.proxy import router as routing
from ucmd.proxy.prompt import read_fields, read_prompt
from ucmd.proxy.router import Router, SeenPrefixes

HOSTS = [["a"], ["b"], ["c"], ["d"]]


def prompt(text, **fields):
    return read_prompt(read_fields(json.dumps({"prompt": text, **fields}).encode()))


def serve(router, text, candidates=None):
    engine = router.begin(prompt(text), candidates or router.engines)
    router.end(engine)
    return engine.url


@settings(deadline=None)
@given(shared=st.integers(0, 300_000), rest=st.integers(1, 5000))
def test_a_match_is_the_shared_text_or_a_little_less(shared, rest):
    seen = SeenPrefixes()
    seen.add(prompt("x" * shared + "y" * rest))
    matched = seen.matched_bytes(prompt("x" * shared + "z" * rest))
    assert min(shared - 256, 0.94 * shared) <= matched <= shared + len('"')


def test_only_what_changes_the_kv_changes_the_keys():
    text = "x" * 1000
    keys = prompt(text, model="m").keys
    assert prompt(text, temperature=1, model="m", stream=True).keys == keys
    for other in ({"model": "n"}, {"cache_salt": "s"}, {"tools": [{"name": "t"}]}):
        assert set(prompt(text, **{"model": "m"} | other).keys).isdisjoint(keys)


def test_old_prefixes_are_forgotten_and_those_in_use_are_not(monkeypatch):
    monkeypatch.setattr(routing, "_GENERATION_KEYS", 20)
    seen, old, used = SeenPrefixes(), prompt("o" * 1024), prompt("u" * 1024)
    seen.add(old)
    seen.add(used)
    for number in range(50):
        seen.add(prompt(str(number).ljust(1024)))
        assert seen.matched_bytes(used) == 1024
        seen.add(used)
    assert seen.matched_bytes(old) == 0


def test_a_long_shared_prefix_attracts_requests_and_a_short_one_does_not():
    for shared, hosts_used in ((5000, 1), (300, 4)):
        router = Router(HOSTS, 1.25)
        texts = ["s" * shared + str(number) * 5000 for number in range(8)]
        assert len({serve(router, text) for text in texts}) == hosts_used


@pytest.mark.parametrize("bound", [1, 1.25, 2])
def test_one_hot_prefix_gives_no_engine_more_than_its_bound_of_any_window(bound):
    router = Router(HOSTS, bound)
    chosen = [serve(router, "hot" * 500) for _ in range(3000)]
    windows = (chosen[start : start + 1024] for start in range(0, 2000, 37))
    assert max(max(Counter(window).values()) for window in windows) == bound * 256


def test_an_engine_whose_requests_do_not_end_gets_no_more():
    router = Router(HOSTS, 1.25)
    for _ in range(3000):
        engine = router.begin(prompt("hot" * 500), router.engines)
        if engine.url != "a":
            router.end(engine)
    assert router.engines[0].requests == 6


def test_engines_that_share_a_daemon_share_its_prefixes():
    router = Router([["a1", "a2"], ["b1", "b2"]], 1.25)
    assert Counter(serve(router, "x" * 1000) for _ in range(10)) == {"a1": 5, "a2": 5}


def test_conversations_stay_where_they_are_when_an_engine_returns():
    router = Router([["a"], ["b"]], 1.25)
    for _ in range(600):
        serve(router, "x" * 1000, router.engines[:1])
    router.forget_shares()
    assert [serve(router, text * 1000) for text in "xy"] == ["a", "b"]


def test_the_replay_of_a_trace_keeps_conversations_that_round_robin_loses(directory):
    """Forty conversations of eight turns, in a random order. No host could hold them all."""
    rng, trace = random.Random(0), directory / "turns.jsonl"
    with trace.open("w") as file:
        for turn in range(8):
            for user in rng.sample(range(40), 40):
                blocks = [user * 100 + block for block in range(4 + turn)]
                line = {"timestamp": turn * 1000, "output_length": 10, "hash_ids": blocks}
                print(json.dumps(line), file=file)
    command = [sys.executable, "-m", "benchmarks.proxy.routing", trace, "--percent=30"]
    result = run(command, cwd=Path(__file__).parents[2], check=True)
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if "turns" in line]
    assert len(rows) == 2
    for _, _, round_robin, routed, _, busiest in rows:
        assert float(routed) == pytest.approx(49 / 60, abs=0.001)  # Every block but the new ones.
        assert float(round_robin) < float(routed) / 2
        assert float(busiest) <= 1.25
