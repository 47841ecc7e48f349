"""Sparse attention with offload, against a real daemon."""

import pytest
import torch

from beyond.helpers import LiveTensors, exact, kv_bytes, replayed, with_attention
from support import manual
from support.tiny_model import TOLERANCE, checked, distance, generate, logits, prompt, tiny_model
from ucmd.engine_shims.transformers import CachedModel, Offload, Selector, Sparse
from ucmd.engine_shims.transformers.beyond.selectors import SELECTORS
from ucmd.engine_shims.transformers.beyond.sparse_layer import SparseLayer


def documented_selector():
    code = manual.snippets("docs/beyond.md", "python")[-1]
    names = {}
    exec(code, names)
    return names["Bounds"]


@pytest.fixture
def attended(monkeypatch):
    """For each layer and step, the whole blocks that were chosen for its attention."""
    steps, attend = {}, SparseLayer.attend

    def recording(layer, *arguments):
        steps.setdefault(layer._number, []).append(set(layer._resident))
        return attend(layer, *arguments)

    monkeypatch.setattr(SparseLayer, "attend", recording)
    return steps


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("tokens", [3, 96])
def test_keeping_every_block_is_exact(cached, selector, tokens):
    exact(cached, prompt(tokens), Sparse(selector, budget=1), 20)


@pytest.mark.parametrize("selector", [*SELECTORS, "documented"])
def test_each_step_attends_to_just_the_blocks_chosen(cached, attended, selector):
    tokens = 360
    sparse = Sparse(documented_selector() if selector == "documented" else selector, 0.3)
    ours = generate(cached, prompt(tokens), 45, technique=sparse)

    def attend(layer, queries, keys, values, scale):
        seen = torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool).tril()
        for position, blocks in enumerate(attended[layer], tokens):
            last = position // 16
            assert {0, last - 2, last - 1} <= blocks
            assert len(blocks) + 1 == int(0.3 * (last + 1))
            for block in set(range(last)) - blocks:
                seen[position, 16 * block : 16 * block + 16] = False
        return (queries @ keys.mT * scale).masked_fill(~seen, -torch.inf).softmax(2) @ values

    assert distance(logits(ours), replayed(with_attention(cached.model, attend), ours)) <= TOLERANCE
    fetched = [later - first for first, *rest in attended.values() for later in rest]
    assert any(min(blocks, default=tokens) < tokens // 16 for blocks in fetched)


@pytest.mark.parametrize("name", [*SELECTORS, "documented"])
def test_a_selector_finds_the_block_that_matches_the_query(name):
    torch.manual_seed(0)
    selector = documented_selector()() if name == "documented" else SELECTORS[name]()
    keys, queries = torch.randn(2, 40, 16, 64) + 2 * torch.randn(64), torch.randn(2, 1, 64)
    keys[0, 7, 4:10] += 3 * queries[0]
    keys[1, 33, 4:10] += 3 * queries[1]
    summaries = torch.cat([selector.summarise(part) for part in keys.split(30, 1)], 1)
    assert selector.score(queries / 8, summaries).argmax(2).tolist() == [[7], [33]]
    assert name == "documented" or summaries.nbytes <= keys.nbytes / 16


@pytest.mark.parametrize("selector", SELECTORS)
def test_under_30_percent_of_the_kv_is_resident(client, selector):
    model = tiny_model(head_dim=256, num_attention_heads=2, max_position_embeddings=2048)
    cached, ids, resident = CachedModel(model, client), prompt(1030), []
    generate(cached, ids[:, :1], 1, technique=Sparse())

    def measure(ids, scores):
        resident.append(live.now / kv_bytes(model, ids.shape[1]))
        return scores

    with LiveTensors() as live:
        cached.generate(
            ids, max_new_tokens=12, technique=Sparse(selector), logits_processor=[measure]
        )
    assert 0.25 < min(resident) <= max(resident) < 0.30


def test_a_sparse_reply_answers_no_lookup(cached):
    chat = generate(cached, prompt(208), 40, technique=Sparse()).sequences
    assert cached.last_reuse.stored_tokens == 240
    assert exact(cached, chat, Offload()).loaded_tokens == 208
    assert checked(cached, chat).loaded_tokens == 0


def test_a_loaded_prompt_gives_the_same_reply(cached):
    cold, warm = (logits(generate(cached, prompt(306), 12, technique=Sparse())) for _ in range(2))
    assert cached.last_reuse.loaded_tokens == 288
    assert distance(cold, warm) <= TOLERANCE


class Flat(Selector):
    def summarise(self, keys):
        return keys.mean(2)

    def score(self, queries, summaries):
        return summaries.sum(2, keepdim=True).mT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("quest",), "one of esa, gsa, kvstar or a subclass of Selector, not 'quest'"),
        ((Flat(),), "a subclass of Selector"),
        ((Flat,), r"Flat gave scores of the shape \(2, 1, 6\), not \(2, 10, 6\)"),
        ((type("Never", (Flat,), {"period": 0}),), "period must be at least 1"),
        (("esa", 0), "budget must be"),
        (("esa", 25), "up to 1, not 25"),
    ],
)
def test_bad_settings_are_named(cached, arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(cached, prompt(100), technique=Sparse(*arguments))
