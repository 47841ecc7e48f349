"""ReRoPE, against a real daemon."""

import math

import pytest
import torch

from beyond.helpers import exact, replayed, with_attention
from support.tiny_model import TOLERANCE, checked, distance, generate, logits, prompt
from ucmd import Client
from ucmd.engine_shims.transformers import CachedModel, ReRoPE, Reuse
from ucmd.engine_shims.transformers.beyond import rerope

SHORT = ReRoPE(window=40, training_length=100)


def by_definition(model, output, settings):
    """Rotates each query by its clamped distance from each key, as a complex number."""
    frequencies = model.model.rotary_emb.inv_freq
    positions = torch.arange(output.sequences.shape[1] - 1)
    distances = positions[:, None] - positions
    turns = torch.exp(1j * distances.clamp(max=settings.window)[..., None] * frequencies)
    gain = ((positions + 1).log() / math.log(settings.training_length)).clamp(min=1)[:, None]

    def attend(layer, queries, keys, values, scale):
        queries, keys = (torch.complex(*each.chunk(2, 2)) for each in (queries, keys))
        scores = torch.einsum("hqd,qkd,hkd->hqk", queries, turns, keys.conj()).real * gain * scale
        return scores.masked_fill(distances < 0, -torch.inf).softmax(2) @ values

    return replayed(with_attention(model, attend), output, position_ids=0 * positions[None])


def follows_the_definition(cached, ids, settings=SHORT, new_tokens=4):
    ours = generate(cached, ids, new_tokens, technique=settings)
    assert distance(logits(ours), by_definition(cached.model, ours, settings)) <= TOLERANCE
    return cached.last_reuse


def test_it_is_exact_within_its_window(cached):
    assert exact(cached, prompt(240), ReRoPE(), 17) == Reuse(0, 256)
    assert exact(cached, prompt(240), ReRoPE()) == Reuse(239, 0)


@pytest.mark.parametrize("window", [1, 40, 150])
def test_distances_are_clamped_and_late_queries_scaled(cached, window):
    follows_the_definition(cached, prompt(270), ReRoPE(window, 160))


def test_a_reply_may_cross_the_window(cached):
    follows_the_definition(cached, prompt(35), new_tokens=20)


def test_a_prompt_may_take_several_passes(cached, monkeypatch):
    monkeypatch.setattr(rerope, "_PASS_TOKENS", 30)
    follows_the_definition(cached, prompt(140))


def test_it_reads_on_from_its_cached_prompt_and_reply(cached):
    chat = generate(cached, prompt(120), 30, technique=SHORT).sequences
    assert follows_the_definition(cached, torch.cat([chat, prompt(20, 1)], 1)) == Reuse(144, 16)


def test_ordinary_blocks_serve_it_only_within_the_window(cached):
    generate(cached, prompt(150))
    assert follows_the_definition(cached, prompt(150)) == Reuse(32, 144)
    assert follows_the_definition(cached, prompt(150)) == Reuse(144, 0)


def test_its_kv_answers_no_exact_lookup_and_no_other_settings(cached):
    generate(cached, prompt(150), technique=SHORT)
    for other in (ReRoPE(41, 100), ReRoPE(40, 101)):
        assert follows_the_definition(cached, prompt(150), other).loaded_tokens == 0
    assert checked(cached, prompt(150)).loaded_tokens == 0


def test_it_needs_no_daemon(cached, directory):
    with Client(directory / "absent.sock") as client:
        assert follows_the_definition(CachedModel(cached.model, client), prompt(120)) == Reuse(0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "window must be at least 1"),
        ((8, 1), "training_length must be at least 2"),
        ((513,), "window of 513 is over the training length of 512"),
    ],
)
def test_bad_settings_are_named(cached, arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(cached, prompt(30), technique=ReRoPE(*arguments))
