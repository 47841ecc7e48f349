"""The ring thread spins, naps and sleeps between requests, and misses none."""

import contextlib
import math
import random
import time

import psutil

from support.daemon import eventually
from support.engine import prompt


def test_a_lookup_is_answered_whenever_it_comes(daemon, start_engine):
    engine = start_engine(daemon.socket, timeout=10)
    engine.store(keys := prompt(1, 8))
    pauses = random.Random(0)
    for _ in range(1500):
        end = time.perf_counter() + pauses.uniform(0, pauses.choice([0.0001, 0.003]))
        while time.perf_counter() < end:
            pass
        assert engine.peek(keys) == 8


def test_the_naps_end(daemon, start_engine):
    def wakings():
        """Of all its threads. One may end while they are read."""
        with contextlib.suppress(psutil.NoSuchProcess):
            threads = psutil.Process(daemon.process.pid).threads()
            return sum(psutil.Process(each.id).num_ctx_switches().voluntary for each in threads)
        return math.nan

    def sleeps():
        before = wakings()
        time.sleep(0.2)
        return abs(wakings() - before) < 50

    engine = start_engine(daemon.socket)
    engine.store(keys := prompt(1, 8))
    assert engine.peek(keys) == 8
    assert eventually(sleeps)
