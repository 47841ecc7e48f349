"""What the daemon learns of SGLang's requests, and what the linker does with its answers."""

import threading

import pytest
import torch

from engines.sglang.models import prompt
from support.daemon import UCMCTL, run
from ucmd import KVCache
from ucmd.ipc.client.request import Request


@pytest.fixture
def told(monkeypatch):
    """Each match as (blocks of the prompt, start, limit), and each end as its reply's length."""
    told, match, end = [], Request.match, Request.end

    def record_match(request, start=0, limit=None):
        told.append((len(request.keys), start, limit))
        return match(request, start, limit)

    def record_end(request, reply_tokens=0):
        told.append(reply_tokens)
        end(request, reply_tokens)

    monkeypatch.setattr(Request, "match", record_match)
    monkeypatch.setattr(Request, "end", record_end)
    return told


def test_the_daemon_sees_the_head_that_sglang_has_itself(start_tree, told):
    tree = start_tree()
    tree.compute(prompt(160))
    assert [tree.hit(prompt(200)), tree.hit(prompt(165)), tree.hit(prompt(192))] == [160] * 3
    assert told == [(12, 10, 12), (10, 10, 10), (12, 10, 11)]


def test_a_reply_follows_its_prompt_and_has_its_length_told(start_tree, told, monkeypatch):
    tree, stores, store = start_tree(), [], KVCache.store

    def record(kv, keys, ids, parent, *arguments, **hints):
        stores.append((keys, parent))
        return store(kv, keys, ids, parent, *arguments, **hints)

    monkeypatch.setattr(KVCache, "store", record)
    req = tree.enqueue(prompt(70))
    tree.compute(prompt(70))
    req.output_ids.extend(prompt(100)[70:])
    tree.cache.linker.release_request(req.cache_request_handle)
    tree.compute(prompt(100))
    assert told == [(4, 0, 4), 30]
    assert [parent for _, parent in stores] == [None, stores[0][0][-1]]
    assert start_tree().hit(prompt(100)) == 96


def test_pages_that_were_declined_are_offered_only_with_a_later_request(
    start_tree, daemon, monkeypatch
):
    tree, match = start_tree(), Request.match

    def admit_three(request, *arguments):
        answer = match(request, *arguments)
        request.admitted = 3
        return answer

    with monkeypatch.context() as patch:
        patch.setattr(Request, "match", admit_three)
        tree.hit(prompt(100))
        tree.compute(prompt(100))
    assert daemon.stats()["traffic"]["stored_blocks"] == 3
    tree.hit(prompt(120))
    tree.compute(prompt(120))
    assert start_tree().hit(prompt(120)) == 112


@pytest.mark.parametrize("kind", ["full", "swa", "mamba"])
def test_a_head_that_the_daemon_lost_is_stored_again_with_what_follows_it(start_tree, daemon, kind):
    tree = start_tree(kind)
    tree.compute(prompt(64))
    tree.compute(prompt(160))
    assert run([*UCMCTL, "purge", "llama", "--socket", daemon.socket]).returncode == 0
    assert tree.hit(prompt(230)) == 160
    tree.compute(prompt(230))
    assert start_tree(kind).hit(prompt(230)) == 224


def test_the_linkers_threads_choose_their_device_before_they_copy(start_tree, monkeypatch):
    chosen = {}
    monkeypatch.setattr(
        torch.cpu,
        "set_device",
        lambda device: chosen.update({threading.current_thread().name: device}),
    )
    start_tree().compute(prompt(100))
    assert start_tree().hit(prompt(100)) == 96
    assert chosen == dict.fromkeys(["ucmd-store_0", "ucmd-load_0"], torch.device("cpu"))
