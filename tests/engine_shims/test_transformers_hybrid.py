"""The transformers shim with sliding-window, recurrent and MLA models, and with batches."""

import copy
import itertools
import signal

import pytest
import torch

from support.daemon import eventually
from support.tiny_model import (
    HYBRIDS,
    TOLERANCE,
    checked,
    distance,
    generate,
    logits,
    prompt,
    store_zeros,
    tiny_model,
)
from ucmd import Client, KVCache, block_hashes
from ucmd.engine_shims.transformers import CachedModel, Reuse
from ucmd.engine_shims.transformers.cache import CACHE_ARGUMENT
from ucmd.engine_shims.transformers.checkpoints import checkpoints
from ucmd.engine_shims.transformers.identity import Identifier

pytestmark = pytest.mark.usefixtures("one_thread")

MODELS = {"llama": {}, **HYBRIDS}
RECURRENT = ["qwen3_next", "granitemoehybrid", "mamba2", "falcon_h1", "lfm2"]


@pytest.fixture
def cached(client):
    return lambda kind, **changes: CachedModel(model_of(kind, **changes), client)


def model_of(kind, **changes):
    return tiny_model(kind, **MODELS.get(kind, {}) | changes)


def joined(*prompts):
    return torch.cat(prompts, dim=1)


def left_padded(*prompts):
    width = max(ids.shape[1] for ids in prompts)
    ids = torch.cat([torch.nn.functional.pad(ids, (width - ids.shape[1], 0)) for ids in prompts])
    return ids, {"attention_mask": (ids > 0).long()}


def reuse_every_model(pipe, socket):
    torch.set_num_threads(1)
    results = {}
    with Client(socket, required=True) as client:
        for kind in HYBRIDS:
            cached = CachedModel(model_of(kind), client)
            control = logits(generate(cached, prompt(98), salt="zeroed"))
            warm = logits(generate(cached, prompt(98)))
            results[kind] = cached.last_reuse, warm, control
    return results


def test_a_fresh_process_matches_a_cold_run_and_zeroed_blocks_do_not(
    cached, client, daemon, start_child
):
    cold = {}
    for kind in HYBRIDS:
        writer = cached(kind)
        assert checked(writer, prompt(97)) == Reuse(0, 96), kind
        store_zeros(writer.model, client, prompt(97), "zeroed")
        cold[kind] = logits(generate(writer.model, prompt(98)))
    results = start_child(reuse_every_model, daemon.socket).receive()
    for kind, (reuse, warm, control) in results.items():
        assert reuse == Reuse(96, 0), kind
        assert distance(warm, cold[kind]) < TOLERANCE, kind
        assert distance(control, cold[kind]) > 100 * TOLERANCE, kind


@pytest.mark.parametrize("kind", ["gemma3_text", "mistral", "qwen3_next"])
def test_a_windowed_group_loads_only_its_window(cached, client, daemon, kind):
    model = cached(kind)
    checked(model, prompt(321))
    namespace = Identifier(model.model, client, 16).identify().kv.namespace
    assert checked(model, prompt(322)) == Reuse(320, 0)
    assert namespace.windows[-1] == (1 if kind in RECURRENT else 3)
    sizes = zip(namespace.windows, namespace.shards["all"], strict=True)
    wanted = sum((window or 20) * layout.nbytes for window, layout in sizes)
    eventually(lambda: daemon.stats()["traffic"]["loaded_bytes"] == wanted)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_shared_prefix_hits_under_a_different_suffix(cached, kind):
    model = cached(kind)
    generate(model, joined(prompt(150), prompt(60, seed=1)), 1)
    reuse = checked(model, joined(prompt(150), prompt(40, seed=2)))
    assert reuse.loaded_tokens == (128 if kind in RECURRENT else 144)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_next", "mamba2"])
def test_the_next_turn_reuses_the_reply_and_a_repeat_the_prompt(cached, kind):
    model = cached(kind)
    first_turn = model.generate(prompt(40), max_new_tokens=45, do_sample=True)
    assert model.last_reuse == Reuse(0, 80)
    assert checked(model, joined(first_turn, prompt(10, seed=1))) == Reuse(80, 16)
    assert checked(model, prompt(40)).loaded_tokens == 32


@pytest.mark.parametrize("kind", ["mistral", "qwen3_next"])
def test_prompts_that_end_at_a_blocks_edge(cached, kind):
    model = cached(kind)
    loaded = [checked(model, prompt(n), 1).loaded_tokens for n in (1, 16, 16, 17, 64, 64, 65)]
    assert loaded == [0, 0, 0, 16, 16, 48, 64]


def test_attention_blocks_without_their_state_shrink_the_hit(cached, client):
    model = cached("qwen3_next")
    checked(model, prompt(40))
    zeros = Identifier(model.model, client, 16).identify().kv
    assert zeros.store(block_hashes(prompt(96)[0], 16), [[0] * 6, [None] * 6]).wait() == 6
    assert checked(model, prompt(100)).loaded_tokens == 32


def test_checkpoints_are_few_and_lose_little_of_any_prefix():
    lengths = checkpoints(0, 8192, 16)
    assert len(lengths) == 36
    for kept, following in itertools.pairwise([0, *lengths]):
        assert following - kept <= max(8, following / 5)
    assert checkpoints(8, 20, 16) == [16, 20]
    assert checkpoints(20, 20, 16) == checkpoints(0, 0, 16) == []


@pytest.mark.parametrize("kind", MODELS)
def test_the_rows_of_a_padded_batch_share_with_single_prompts(cached, client, kind):
    model = cached(kind)
    generate(model, prompt(100), 1)
    ids, mask = left_padded(prompt(110), prompt(105), joined(prompt(97), prompt(20, seed=1)))
    assert checked(model, ids, 20, **mask).loaded_tokens >= 3 * 89
    replies = generate(model.model, ids, 20, **mask).sequences
    for row, loaded in zip(replies, (128, 112, 128), strict=True):
        row = row[int((row > 0).long().argmax()) :]
        assert checked(model, row[None], 1).loaded_tokens == loaded

    store_zeros(model.model, client, prompt(96), "zeroed")
    control = generate(model, ids, 1, salt="zeroed", **mask)
    assert (
        distance(logits(control), logits(generate(model.model, ids, 1, **mask))) > 100 * TOLERANCE
    )


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_next"])
def test_a_cold_row_does_not_cost_the_others_their_hits(cached, kind):
    model = cached(kind)
    generate(model, prompt(401), 1)
    ids, mask = left_padded(prompt(402), prompt(402, seed=1), prompt(402), prompt(2, seed=2))
    assert checked(model, ids, **mask) == Reuse(800, 400)
    assert checked(model, prompt(403, seed=1)) == Reuse(400, 0)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_cold_batch_takes_one_pass_and_is_stored(cached, kind):
    model, passes = cached(kind), []
    ids, mask = left_padded(*(prompt(50 + 10 * seed, seed) for seed in range(4)))
    generate(model, ids[:1], 1, salt="probes the padding", attention_mask=(ids[:1] > 0).long())
    model.model.register_forward_hook(lambda *_: passes.append(1))
    generate(model, ids, 1, **mask)
    assert (len(passes), model.last_reuse) == (1, Reuse(0, 48 + 48 + 64 + 80))
    for seed, loaded in enumerate((48, 48, 64, 80)):
        assert checked(model, prompt(90, seed)).loaded_tokens == loaded


@pytest.mark.parametrize("kind", ["llama", "qwen3_next"])
def test_the_filler_after_a_finished_row_is_not_stored(cached, kind):
    model, (ids, _) = cached(kind), left_padded(prompt(40), prompt(36, seed=1))
    options = {"pad_token_id": 0, "do_sample": True}
    ended, going = generate(model.model, ids, 50, **options).sequences[:, 40:].tolist()
    end = next(token for token in ended[9:20] if token not in going + ended[:9])
    assert checked(model, ids, 50, eos_token_id=end, **options) == Reuse(0, 48 + 80)


def test_a_returned_cache_is_an_ordinary_one(cached):
    model = cached("gemma3_text")
    generate(model, prompt(70))
    cache = copy.deepcopy(generate(model, prompt(80), 1)[CACHE_ARGUMENT])
    mask = torch.ones(1, 90, dtype=torch.long)
    ours = generate(model.model, prompt(90), attention_mask=mask, **{CACHE_ARGUMENT: cache})
    assert distance(logits(ours), logits(generate(model.model, prompt(90)))) < TOLERANCE
    assert not cache.end_recording()


def test_the_callers_logits_processors_still_run(cached):
    def always_seven(_, scores):
        return scores.index_fill(1, torch.tensor(7), 1e9)

    processors = [always_seven]
    output = cached("lfm2").generate(prompt(40), max_new_tokens=2, logits_processor=processors)
    assert (output[0, 40:].tolist(), processors) == ([7, 7], [always_seven])


def test_a_model_that_counts_its_padding_is_bypassed_only_when_padded(cached):
    model = cached("bart", decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=64)
    ids, mask = left_padded(prompt(40), prompt(35))
    assert "left padding" in checked(model, ids, tolerance=0, **mask).bypassed
    assert checked(model, torch.cat([prompt(40), prompt(40, seed=1)])) == Reuse(0, 64)


def test_a_model_that_cannot_continue_from_its_cache_is_bypassed(cached, daemon):
    """RecurrentGemma keeps its state in its modules, where no cache can reach it."""
    model = cached("recurrent_gemma", num_hidden_layers=3)
    assert checked(model, prompt(40), tolerance=0).bypassed
    assert daemon.dram()["blocks"] == 0


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_next"])
def test_a_daemon_killed_between_lookup_and_load_costs_only_the_hit(
    cached, daemon, monkeypatch, kind
):
    model, load = cached(kind), KVCache.load
    checked(model, prompt(100))
    monkeypatch.setattr(
        KVCache, "load", lambda *a, **k: (daemon.end(signal.SIGKILL), load(*a, **k))[1]
    )
    ids, mask = left_padded(prompt(110), prompt(100))
    assert checked(model, ids, **mask) == Reuse(0, 0)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"num_return_sequences": 2, "do_sample": True}], ids=str
)
def test_beams_and_samples_load_and_store_their_prompts(cached, kind, options):
    model = cached(kind)
    assert checked(model, prompt(70), **options) == Reuse(0, 64)
    assert checked(model, prompt(100), **options) == Reuse(64, 32)
    ids, mask = left_padded(prompt(97), prompt(40, seed=1), prompt(1, seed=2))
    assert checked(model, ids, **mask, **options) == Reuse(96, 32)
    assert checked(model, prompt(45, seed=1)).loaded_tokens == 32
    assert checked(model, prompt(1), **options) == Reuse(0, 0)
