"""Parallel ranks, speculative decoding, fp8 KV and asynchronous scheduling."""

import json

import pytest

from engines.vllm.engine import (
    TOLERANCE,
    agree,
    connector,
    core_of,
    counters,
    finish_saves,
    generate,
    reset,
)
from engines.vllm.models import KINDS, save_eagle_head, save_model

# One engine can then be both ends: a reset empties its own cache, and leaves ucmd's.
FIXED = {"kv_transfer_config": connector(fixed_weights=True)}


def check_round_trip(host, engine, fresh):
    size = engine.block_tokens
    control, question = fresh(2 * size + 9), fresh(2 * size - 2)
    cold = engine.ask(control)
    engine.call(reset)
    host.zero_every_block()
    assert not agree(engine.ask(control), cold, 100 * TOLERANCE)

    prompt = question + engine.ask(question, new_tokens=6).tokens + fresh(9)
    engine.call(reset)
    warm = engine.ask(prompt, new_tokens=4)
    assert warm.cached == 2 * size
    assert agree(warm, engine.ask_cold(prompt, new_tokens=4))


def shards(host):
    """Their names, for each namespace."""
    spaces = host.daemon.stats()["namespaces"]
    return sorted(sorted(json.loads(space["description"])["shards"]) for space in spaces)


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        ("tensor_parallel_size", ["stage 1/1 heads 1/2", "stage 1/1 heads 2/2"]),
        ("pipeline_parallel_size", ["stage 1/2 heads 1/1", "stage 2/2 heads 1/1"]),
    ],
)
@pytest.mark.every_release
def test_each_rank_is_a_shard(host, fresh, setting, names):
    # Each of its two stages has one of its two groups, and nothing of the other.
    model = save_model("sliding-window", host.directory / "model")
    engine = host.start(model, **{setting: 2}, **FIXED)
    check_round_trip(host, engine, fresh)
    assert shards(host) == [names]


def test_mla_on_two_ranks_is_stored_once_and_shared_with_one_rank(host, fresh):
    model = save_model("mla", host.directory / "model")
    settings = KINDS["mla"].settings
    two, one = host.launch(model, tensor_parallel_size=2, **settings), host.start(model, **settings)
    prompt = fresh(100)
    cold = two.wait_until_started().ask(prompt)
    assert host.daemon.dram()["blocks"] == host.traffic("stored_blocks") == 6
    warm = one.ask(prompt)
    assert warm.cached == 96
    assert agree(warm, cold)
    loaded = host.traffic("loaded_blocks")
    assert agree(two.ask(prompt), cold)
    assert host.traffic("loaded_blocks") == loaded + 2 * 6


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_speculative_decoding(host, fresh, method):
    model, draft = save_model("full", host.directory / "model"), host.directory / "draft"
    draft = save_eagle_head(draft) if method == "eagle" else save_model("full", draft, seed=1)
    speculation = {"method": method, "model": str(draft), "num_speculative_tokens": 2}
    check_round_trip(host, host.start(model, speculative_config=speculation, **FIXED), fresh)


def test_fp8_blocks_load_but_not_into_another_format_of_the_same_size(host, fresh):
    model = save_model("full", host.directory / "model")
    other = host.launch(model, kv_cache_dtype="fp8_e5m2", **FIXED)
    engine = host.start(model, kv_cache_dtype="fp8_e4m3", **FIXED)
    check_round_trip(host, engine, fresh)
    prompt = fresh(300)
    engine.ask(prompt)
    assert other.wait_until_started().ask(prompt).cached == 0


def steps_in_flight(llm):
    return core_of(llm).batch_queue_size


@pytest.mark.every_release
def test_asynchronous_scheduling_with_preemption(host, fresh):
    """It is the default on GPUs: a step is planned before the last one's tokens are known."""
    model = save_model("full", host.directory / "model")
    engine = host.start(model, async_scheduling=True, num_gpu_blocks_override=18, **FIXED)
    assert engine.call(steps_in_flight) == 2
    check_round_trip(host, engine, fresh)

    questions = [fresh(510) for _ in range(6)]  # Each needs a further block for its third token.
    answers = engine.call(generate, questions, new_tokens=5)
    engine.call(finish_saves)
    assert engine.call(counters)["vllm:num_preemptions"] > 0
    engine.call(reset)
    prompts = [question + a.tokens for question, a in zip(questions, answers, strict=True)]
    warm = engine.call(generate, prompts)
    assert [reply.cached for reply in warm] == [512] * 6
    assert all(map(agree, warm, engine.call(generate, prompts, salt="cold")))
