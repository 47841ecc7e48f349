"""Prefixes move between SGLang's own caches and pools, through a real daemon."""

import pytest
import torch

from engines.sglang.models import PAGE, prompt
from engines.sglang.tree import KINDS, Tree
from support.daemon import eventually
from ucmd import KVCache
from ucmd.engine_shims.sglang.prompts import RecentPrompts


def page_for(kind):
    return 64 if kind == "dsa" else PAGE


def load_every_kind(pipe, socket, model):
    return {
        kind: Tree(socket, model, kind, 1024, page_for(kind)).hit(prompt(200)) for kind in KINDS
    }


def test_a_second_process_with_other_pools_gets_identical_tensors(
    start_tree, start_child, daemon, model
):
    for kind in KINDS:
        tree = start_tree(kind, page=page_for(kind))
        tree.compute(prompt(64, seed=1))  # So that the two use different slots.
        assert tree.hit(prompt(200)) == 0, kind
        tree.compute(prompt(200))
    assert start_child(load_every_kind, daemon.socket, model).receive() == dict.fromkeys(KINDS, 192)


def test_deepseek_v4s_pools_load_through_sglangs_resolver(start_tree, daemon):
    start_tree("v4", page=256).compute(prompt(600))
    reader = start_tree("v4", page=256)
    reader.compute(prompt(256, seed=1))
    assert reader.hit(prompt(600)) == 512
    daemon.zero_every_block()
    with pytest.raises(AssertionError, match="wrong bytes"):
        start_tree("v4", page=256).hit(prompt(600))


def test_a_drafts_page_misses_if_the_token_after_it_differs(start_tree):
    start_tree("full+draft").compute(prompt(100))
    assert start_tree("full+draft").hit(prompt(64) + prompt(30, seed=1)) == 48


@pytest.mark.parametrize("kind", ["full", "swa", "mamba", "full+draft"])
def test_zeroed_blocks_fail_the_comparison(start_tree, monkeypatch, kind):
    writer, store = start_tree(kind), KVCache.store

    def store_zeros(*arguments, **hints):
        *_, last = writer.cache.linker.cache_linker.pools.values()
        last.tensors[-1].zero_()
        return store(*arguments, **hints)

    monkeypatch.setattr(KVCache, "store", store_zeros)
    writer.compute(prompt(200))
    with pytest.raises(AssertionError, match="wrong bytes"):
        start_tree(kind).hit(prompt(200))


@pytest.mark.parametrize(("kind", "window"), [("swa", 3), ("mamba", 1)])
def test_a_windowed_group_loads_only_its_window(start_tree, daemon, kind, window):
    writer = start_tree(kind)
    for tokens in range(32, 321, 32):
        writer.compute(prompt(tokens))
    assert start_tree(kind).hit(prompt(330)) == 320
    eventually(lambda: daemon.stats()["traffic"]["loaded_blocks"] == 20 + window)


@pytest.mark.parametrize("kind", ["swa", "mamba"])
def test_attention_blocks_without_their_window_shrink_the_hit(start_tree, kind):
    writer = start_tree(kind)
    writer.compute(prompt(64))
    writer.compute(prompt(320))
    assert start_tree(kind).hit(prompt(200)) == 64


@pytest.mark.parametrize("kind", ["swa", "mamba"])
def test_a_window_added_where_two_prompts_part_is_shared(start_tree, kind):
    writer = start_tree(kind)
    writer.compute(prompt(160) + prompt(160, seed=1))
    writer.compute(prompt(160))
    assert start_tree(kind).hit(prompt(160) + prompt(50, seed=2)) == 160


@pytest.mark.parametrize("kind", ["full", "swa", "mamba"])
def test_only_what_the_tree_lacks_is_loaded(start_tree, daemon, kind):
    writer = start_tree(kind)
    writer.compute(prompt(160))
    writer.compute(prompt(192))
    reader = start_tree(kind)
    reader.compute(prompt(160))
    assert reader.hit(prompt(200)) == 192
    loaded = {"full": 2, "swa": 4, "mamba": 3}[kind]
    eventually(lambda: daemon.stats()["traffic"]["loaded_blocks"] == loaded)


@pytest.mark.parametrize("options", [{"page": 1}, {"dtype": torch.float8_e4m3fn}], ids=str)
def test_a_shared_prefix_hits_under_a_different_suffix(start_tree, options):
    start_tree(**options).compute(prompt(96) + prompt(50, seed=1))
    assert start_tree(**options).hit(prompt(96) + prompt(50, seed=2)) == 96


@pytest.fixture
def stores(monkeypatch):
    stores, store = [], KVCache.store

    def record(kv, keys, ids, parent, task, decoded, salt):
        stores.append((keys, parent, task, decoded))
        return store(kv, keys, ids, parent, task, decoded=decoded, salt=salt)

    monkeypatch.setattr(KVCache, "store", record)
    return stores


@pytest.mark.parametrize("kind", ["full", "swa", "mamba"])
def test_a_request_labels_its_pages_through_its_session_id(start_tree, stores, kind):
    tree = start_tree(kind, config={"linker_extra_config": {"task": "chat"}})
    labels = {
        "ucmd_task=agent": "agent",
        "ucmd_task=code;user 7": "code",
        "user 7": "chat",
        None: "chat",
        "ucmd_task=x" + "é" * 40: "x" + "é" * 31,
    }
    for seed, (session_id, label) in enumerate(labels.items()):
        stores.clear()
        tree.compute(prompt(64, seed), session_id=session_id)
        assert {task for _, _, task, _ in stores} == {label}


def test_stores_carry_the_task_the_parent_and_the_count_of_generated_pages(start_tree, stores):
    tree = start_tree(config={"linker_extra_config": {"task": "chat"}})
    assert tree.hit(prompt(100)) == 0
    for tokens in (32, 128, 176):
        tree.compute(prompt(tokens))
    assert [(len(keys), task, decoded) for keys, _, task, decoded in stores] == [
        (2, "chat", 0),
        (6, "chat", 2),
        (3, "chat", 3),
    ]
    assert [parent for _, parent, _, _ in stores[:2]] == [None, stores[0][0][-1]]


def test_a_prompt_stored_in_chunks_loses_its_tail_first(start_tree, start_daemon):
    small = start_daemon("--page-size", "64K", "--policy", "lru", dram="2M")
    writer = start_tree(socket=small.socket)
    writer.hit(prompt(321))
    for tokens in (160, 320):
        writer.compute(prompt(tokens))
    writer.compute(prompt(272, seed=1))
    assert 160 <= start_tree(socket=small.socket).hit(prompt(321)) < 320


def test_old_prompts_are_forgotten():
    prompts = RecentPrompts()
    for generation in "abc":
        prompts.add([f"{generation}{number}" for number in range(1 << 17)])
    assert [prompts.parent(page) for page in ("a1", "b1", "c1")] == [None, "b0", "c0"]
