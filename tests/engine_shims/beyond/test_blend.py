"""CacheBlend, against a real daemon."""

import pytest
import torch

from beyond.helpers import exact, replayed, with_attention
from support.tiny_model import TOLERANCE, checked, distance, generate, logits, prompt, tiny_model
from ucmd import Client
from ucmd.engine_shims.transformers import Blend, CachedModel, Reuse

LENGTHS = (40, 32, 75, 7)
CHUNKS = [prompt(length, seed) for seed, length in enumerate(LENGTHS)]
QUESTION = prompt(9, seed=9)


def request(order, recompute=0.15, suffix=QUESTION, **options):
    ids = torch.cat([*(CHUNKS[number] for number in order), suffix], 1)
    return ids, Blend([LENGTHS[number] for number in order], recompute, **options)


def blended(cached, order, recompute=0.15, **options):
    ids, blend = request(order, recompute)
    return logits(generate(cached, ids, technique=blend, **options))


def apart(ids, blend, tokens):
    """A mask under which each chunk sees only itself, and what follows them sees everything."""
    chunk = torch.repeat_interleave(torch.tensor([*blend.chunks, tokens - sum(blend.chunks)]))
    return ((chunk[:, None] == chunk) | (chunk[:, None] == len(blend.chunks))).tril()


def test_recomputing_every_token_is_exact(cached):
    assert exact(cached, *request((0, 1, 2, 3), 1), 20) == Reuse(0, sum(LENGTHS))
    assert exact(cached, *request((3, 2, 0, 1), 1, check_layer=2)) == Reuse(sum(LENGTHS), 0)


@pytest.mark.parametrize("order", [(1,), (0, 1), (2, 3)])
def test_the_chunks_may_be_the_whole_prompt(cached, order):
    for _ in range(2):
        exact(cached, *request(order, 1, suffix=QUESTION[:, :0]))


def test_cached_keys_are_rotated_to_their_new_positions(cached):
    blended(cached, (0, 1, 2, 3))
    ids, blend = request((2, 0, 3, 0, 1), recompute=0)
    ours = generate(cached, ids, technique=blend)
    assert cached.last_reuse == Reuse(sum(blend.chunks), 0)
    mask = apart(ids, blend, ours.sequences.shape[1] - 1)[None, None]
    assert distance(logits(ours), replayed(cached.model, ours, attention_mask=mask)) <= TOLERANCE


def test_the_tokens_that_deviate_most_are_the_ones_recomputed(cached):
    ids, blend = request((1, 2, 0), recompute=0.25)
    ours = generate(cached, ids, technique=blend)
    tokens, chunked = ours.sequences.shape[1] - 1, sum(blend.chunks)
    alone, stale = {}, torch.arange(tokens) < chunked

    def attend(mask, queries, keys, values, scale):
        return (queries @ keys.mT * scale).masked_fill(~mask, -torch.inf).softmax(2) @ values

    def record(layer, queries, keys, values, scale):
        alone[layer] = keys, values
        return attend(apart(ids, blend, tokens), queries, keys, values, scale)

    def mix(layer, queries, keys, values, scale):
        if layer == blend.check_layer:
            deviation = (keys - alone[layer][0])[:, :chunked].norm(dim=(0, 2))
            stale[deviation.topk(-(-chunked // 4)).indices] = False
        elif layer > blend.check_layer:
            keys[:, stale], values[:, stale] = (each[:, stale] for each in alone[layer])
        return attend(torch.ones(tokens, tokens).tril().bool(), queries, keys, values, scale)

    replayed(with_attention(cached.model, record), ours)
    assert distance(logits(ours), replayed(with_attention(cached.model, mix), ours)) <= TOLERANCE
    assert distance(logits(ours), replayed(cached.model, ours)) > 100 * TOLERANCE


def test_the_result_does_not_depend_on_what_was_cached(cached, directory):
    cold = blended(cached, (2, 1, 0))
    assert distance(blended(cached, (2, 1, 0)), cold) <= TOLERANCE
    with Client(directory / "absent.sock") as client:
        alone = CachedModel(cached.model, client)
        assert distance(blended(alone, (2, 1, 0)), cold) <= TOLERANCE
        assert alone.last_reuse == Reuse(0, 0)


def test_only_what_is_missing_of_a_chunk_is_computed(cached):
    generate(cached, CHUNKS[2], technique=Blend([40]))
    warm = blended(cached, (1, 2))
    assert cached.last_reuse == Reuse(32, 32 + 75 - 32)
    assert distance(blended(cached, (1, 2), salt="cold"), warm) <= TOLERANCE
    assert cached.last_reuse.loaded_tokens == 0


def test_a_chunk_is_not_mistaken_for_one_that_ends_in_zeros(cached):
    blended(cached, (3,))
    longer = torch.cat([CHUNKS[3], torch.zeros(1, 9, dtype=torch.long), QUESTION], 1)
    assert exact(cached, longer, Blend([16])).loaded_tokens == 0


def test_blended_kv_never_answers_an_exact_lookup(cached):
    blended(cached, (0, 1, 2))
    assert checked(cached, request((0, 1, 2))[0]).loaded_tokens == 0


def test_chunks_of_another_model_are_not_used(cached, client):
    blended(cached, (0, 1))
    other = CachedModel(tiny_model(seed=1, num_hidden_layers=4), client)
    assert exact(other, *request((0, 1), 1)).loaded_tokens == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "at least 1 token"),
        (([8, 0],), "at least 1 token"),
        ((512,), "list of the chunks' lengths"),
        ((["a passage"],), "list of the chunks' lengths"),
        (([8], 15), "from 0 to 1, not 15"),
        (([8], 0.1, 0), "check_layer must be at least 1"),
        (([8], 0.1, 4), "only 4 layers"),
        (([20, 20],), "have 40 tokens, but the prompt has only 30"),
    ],
)
def test_bad_settings_are_named(cached, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(cached, prompt(30), technique=Blend(*arguments))
