"""One engine stores, and another, with a pool of another size, loads."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from engines.vllm.engine import TOLERANCE, agree, counters, distance, scheduler_of


def group_bytes(llm):
    """The size of one block in each of vLLM's groups, by the kind of group."""
    groups = scheduler_of(llm).kv_cache_config.kv_cache_groups
    return {group.manager_cls.__name__: group.page_size_bytes for group in groups}


@pytest.mark.every_release
def test_another_process_continues_from_the_stored_blocks(pair, fresh):
    prompt = fresh(1100)
    cold = pair.first.ask(prompt)
    warm = pair.second.ask(prompt)
    assert (cold.cached, warm.cached) == (0, 1100 - 1100 % pair.first.block_tokens)
    assert agree(warm, cold), distance(warm, cold)


@pytest.mark.every_release
def test_zeroed_blocks_fail_the_comparison(pair, fresh):
    prompt = fresh(1100)
    cold = pair.first.ask(prompt)
    pair.host.zero_every_block()
    control = pair.second.ask(prompt)
    assert control.cached > 1000
    assert distance(control, cold) > 100 * TOLERANCE


@pytest.mark.parametrize("pair", ["mla"], indirect=True)
def test_mla_agrees_with_transformers(pair, fresh):
    prompt = fresh(100)
    pair.first.ask(prompt)
    warm = pair.second.ask(prompt)
    model = AutoModelForCausalLM.from_pretrained(pair.host.directory / "model")
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).sort().values[-5:]
    assert warm.cached == 96
    assert warm.logprobs[0] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.every_release
def test_a_shared_prefix_hits_under_another_suffix(pair, fresh):
    size = pair.first.block_tokens
    prefix = fresh(4 * size + 9)
    pair.first.ask(prefix + fresh(2 * size))
    prompt = prefix + fresh(size)
    warm = pair.second.ask(prompt)
    assert warm.cached == 4 * size
    assert agree(warm, pair.first.ask_cold(prompt))


def test_a_hit_goes_on_from_what_vllm_has_itself(pair, fresh):
    size = pair.first.block_tokens
    prompt = fresh(5 * size + 9)
    pair.second.ask(prompt[: 2 * size + 9])
    pair.first.ask(prompt)
    before = pair.second.call(counters)["vllm:external_prefix_cache_hits"]
    warm = pair.second.ask(prompt)
    loaded = pair.second.call(counters)["vllm:external_prefix_cache_hits"] - before
    # On a CPU, vLLM keeps no prefixes of its own for MLA.
    assert (warm.cached, loaded) == (5 * size, (5 if pair.kind == "mla" else 3) * size)
    assert agree(warm, pair.first.ask_cold(prompt))


def test_the_last_token_is_left_to_compute(pair, fresh):
    size = pair.first.block_tokens
    prompt = fresh(3 * size)
    cold = pair.first.ask(prompt)
    warm = pair.second.ask(prompt)
    assert warm.cached == 2 * size
    assert agree(warm, cold)


def test_the_next_turn_hits_on_generated_tokens(pair, fresh):
    size = pair.first.block_tokens
    question = fresh(2 * size - 2)
    prompt = question + pair.first.ask(question, new_tokens=4).tokens + fresh(9)
    warm = pair.second.ask(prompt)
    assert warm.cached == (size if pair.kind == "recurrent" else 2 * size)
    assert agree(warm, pair.first.ask_cold(prompt))


def test_a_group_loads_only_its_window(pair, fresh):
    prompt = fresh(1100)
    blocks = 1100 // pair.first.block_tokens
    windows = {"FullAttentionManager": blocks, "SlidingWindowManager": 2, "MambaManager": 1}
    sizes = pair.second.call(group_bytes)
    assert len(sizes) == (1 if pair.kind in ("full", "mla") else 2)
    pair.first.ask(prompt)
    before = pair.host.traffic("loaded_blocks"), pair.host.traffic("loaded_bytes")
    counted = pair.second.call(counters)["vllm:ucmd_loaded_bytes"]
    pair.second.ask(prompt)
    loaded = pair.host.traffic("loaded_bytes") - before[1]
    assert pair.host.traffic("loaded_blocks") - before[0] == sum(map(windows.get, sizes))
    assert loaded <= sum(windows[group] * size for group, size in sizes.items())
    assert pair.second.call(counters)["vllm:ucmd_loaded_bytes"] - counted == loaded


@pytest.mark.parametrize("pair", ["recurrent"], indirect=True)
def test_a_hit_shrinks_to_a_length_that_has_a_recurrent_state(pair, fresh):
    size = pair.first.block_tokens
    stored = fresh(6 * size + 9)  # It leaves states after 2, 4, 5 and 6 blocks.
    pair.first.ask(stored)
    prompt = stored[: 3 * size] + fresh(9)
    warm = pair.second.ask(prompt)
    assert warm.cached == 2 * size
    assert agree(warm, pair.first.ask_cold(prompt))
