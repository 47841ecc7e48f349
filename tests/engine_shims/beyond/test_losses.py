"""Offload and sparse attention, when the daemon fails while it has the only copy of their KV."""

import os
import signal

import numpy as np
import pytest

from beyond.helpers import at_steps, exact, replayed
from support.daemon import eventually
from support.tiny_model import TOLERANCE, distance, generate, logits, prompt, tiny_model
from ucmd import Client, KVCache
from ucmd.engine_shims.transformers import CachedModel, Offload, Reuse, Sparse
from ucmd.engine_shims.transformers.beyond import offloaded_kv
from ucmd.engine_shims.transformers.beyond.offloaded_kv import OffloadedKV


@pytest.fixture
def connect(cleanups):
    def connect(socket):
        client = cleanups.enter_context(Client(socket, timeout=30))
        return CachedModel(tiny_model(num_hidden_layers=4), client), client

    return connect


def recomputed(caplog):
    """How many tokens each recovery began with."""
    return [record.args[0] for record in caplog.records if "recomputing" in record.msg]


def test_offload_recomputes_when_the_daemon_is_killed(daemon, connect, caplog):
    cached, _ = connect(daemon.socket)
    exact(cached, prompt(100), Offload(), 24, **at_steps({3: lambda: daemon.end(signal.SIGKILL)}))
    assert recomputed(caplog) == [103]


def test_offload_goes_on_with_a_new_daemon(daemon, connect, caplog):
    cached, client = connect(daemon.socket)

    def restart():
        daemon.end()
        eventually(lambda: not client.connected, 60)
        daemon.start()
        eventually(lambda: client.connected, 60)

    assert exact(cached, prompt(100), Offload(), 20, **at_steps({3: restart})) == Reuse(0, 112)
    assert recomputed(caplog) == [103]


def test_offload_ends_however_often_its_kv_is_lost(cached, purge, caplog):
    exact(cached, prompt(100), Offload(), 8, **at_steps(dict.fromkeys(range(8), purge)))
    assert recomputed(caplog) == [101, 102]


def test_offload_recomputes_a_prefix_lost_after_its_lookup(cached, purge, monkeypatch, caplog):
    exact(cached, prompt(100), Offload())
    find = OffloadedKV.find
    monkeypatch.setattr(OffloadedKV, "find", lambda *arguments: (find(*arguments), purge())[0])
    assert exact(cached, prompt(120), Offload()).loaded_tokens == 0
    assert recomputed(caplog) == [120]


def test_offload_keeps_what_a_small_daemon_cannot(start_daemon, connect, caplog):
    daemon = start_daemon("--hold-seconds", "600", dram="1M")
    cached, _ = connect(daemon.socket)
    exact(cached, prompt(400), Offload(), 20)
    assert daemon.dram()["blocks"] > 0
    assert "stays in host memory" in caplog.text
    assert not recomputed(caplog)


def test_offload_takes_a_lapsed_hold_again(start_daemon, connect, monkeypatch, caplog):
    daemon = start_daemon("--hold-seconds", "600", "--policy", "lru", dram="2M")
    cached, client = connect(daemon.socket)
    others = client.register("another model", [np.zeros((1, 4096), np.float32)])
    holds, match = [], KVCache.match
    monkeypatch.setattr(offloaded_kv, "_RENEW_SECONDS", -1)
    monkeypatch.setattr(KVCache, "match", lambda *a: holds.append(match(*a)) or holds[-1])

    def lapse():
        for each in holds:
            others.release(each.hold)

    def flood():
        assert all(others.store([os.urandom(16)], [0]).wait() for _ in range(300))

    exact(cached, prompt(100), Offload(), 4, **at_steps({1: lapse, 2: flood}))
    assert not recomputed(caplog)


def test_sparse_recomputes_when_the_daemon_is_killed(daemon, connect, caplog):
    cached, _ = connect(daemon.socket)
    ids, sparse = prompt(400), Sparse(budget=0.3)
    whole = logits(generate(cached, ids, 30, technique=sparse))
    kill = at_steps({2: lambda: daemon.end(signal.SIGKILL)})
    ours = generate(cached, ids, 30, technique=sparse, **kill)
    (tokens,) = recomputed(caplog)
    step = tokens - 400
    assert distance(logits(ours)[:step], whole[:step]) <= TOLERANCE
    assert distance(logits(ours)[step], replayed(cached.model, ours)[step]) <= TOLERANCE
    afresh = generate(cached, ours.sequences[:, :tokens], 30 - step, technique=sparse)
    assert distance(logits(ours)[step:], logits(afresh)) <= TOLERANCE


def test_sparse_gives_the_same_reply_with_no_daemon(cached, connect, directory):
    alone, _ = connect(directory / "absent.sock")
    ours, theirs = (generate(each, prompt(400), 40, technique=Sparse()) for each in (alone, cached))
    assert distance(logits(ours), logits(theirs)) <= TOLERANCE
    assert alone.last_reuse == Reuse(0, 0)
