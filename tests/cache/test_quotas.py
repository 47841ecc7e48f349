import random

import pytest

from support.engine import prompt
from support.host import refusal

PAGE = 16 << 10


def steady_hit_ratio(daemon, start_engine, flood):
    """The steady model uses 400 of the 640 blocks, and arrives after a flood that uses 800."""
    steady = start_engine(daemon.socket, block_bytes=64, model="steady@1")
    flooder = start_engine(daemon.socket, block_bytes=64, model='fl"ood@1')
    choose, hits = random.Random(1), []

    def serve(engine, keys):
        loaded = engine.load(keys[: engine.kv.lookup(keys)])
        engine.store(keys)
        return loaded / len(keys)

    for number in range(300):
        for _ in range(flood):
            serve(flooder, prompt(100 + choose.randrange(20), 40))
        if number >= 100:
            hits.append(serve(steady, prompt(number % 10, 40)))
    return sum(hits) / len(hits)


@pytest.mark.parametrize("policy", ["adaptive", "lru"])
def test_a_flood_takes_under_two_points_from_a_steady_engine(start_daemon, start_engine, policy):
    def ratio(flood, *flags):
        daemon = start_daemon("--policy", policy, *flags, dram=640 * PAGE)
        return steady_hit_ratio(daemon, start_engine, flood)

    alone = ratio(0)
    assert ratio(6, "--quota", 'fl"ood : 25 %') > alone - 0.02
    assert ratio(6) < alone - 0.02


def test_a_model_may_fill_free_room_and_gives_it_back_first(start_daemon, start_engine):
    daemon = start_daemon("--policy", "lru", "--quota", "big@2:25%", dram=100 * PAGE)
    other, big = (start_engine(daemon.socket, block_bytes=64, model=m) for m in ("big@20", "big@2"))
    assert other.store(prompt(1, 20)) == 20
    assert big.store(prompt(2, 40)) == big.store(prompt(3, 40)) == 40
    daemon.crash_and_restart()
    other, big = (start_engine(daemon.socket, block_bytes=64, model=m) for m in ("big@20", "big@2"))
    assert big.peek(prompt(3, 40)) == 40
    assert other.store(prompt(4, 50)) == 50
    assert [other.peek(prompt(1, 20)), big.peek(prompt(2, 40)), big.peek(prompt(3, 40))] == [
        20,
        0,
        30,
    ]


def test_it_protects_the_ssd_too(start_daemon, start_engine, drive):
    daemon = start_daemon("--policy=lru", "--quota=flood:25%", f"--ssd={drive}:8M", dram="2M")
    steady, flooder = (start_engine(daemon.socket, model=name) for name in ("steady", "flood"))
    steady.store(prompt(1, 60), durable=True)
    for seed in range(2, 22):
        flooder.store(prompt(seed, 20), durable=True)
    daemon.flush()
    assert steady.load(prompt(1, 60)) == 60


@pytest.mark.parametrize("quota", ["llama", "llama:8G", "llama:101%", ":5%"])
def test_a_bad_quota_is_refused(directory, quota):
    assert "like llama:25%" in refusal(directory, "--quota", quota)
