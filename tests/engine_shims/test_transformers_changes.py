"""A transformers model whose weights or settings change never gets the blocks of the old one."""

import pytest
import torch
import transformers

from support.tiny_model import (
    YARN,
    OnPut,
    checked,
    generate,
    prompt,
    tiny_model,
)
from ucmd.engine_shims.transformers import CachedModel, Reuse

pytestmark = pytest.mark.usefixtures("one_thread")

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
LONGROPE = {
    "rope_type": "longrope",
    "factor": 8.0,
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def cached(client):
    return CachedModel(tiny_model(), client)


def test_the_weights_name_a_model_and_its_path_does_not(client, tmp_path):
    def loaded_from(folder, seed):
        tiny_model(seed=seed).save_pretrained(tmp_path / folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        return checked(CachedModel(model, client), prompt(40)).loaded_tokens

    assert [loaded_from("a", 0), loaded_from("b", 0), loaded_from("a", 1)] == [0, 32, 0]


@pytest.mark.parametrize(
    "changes",
    [{"rope_parameters": YARN}, {"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}],
    ids=lambda changes: next(iter(changes)),
)
def test_the_same_weights_with_another_config_miss(cached, client, changes):
    checked(cached, prompt(40))
    assert checked(CachedModel(tiny_model(**changes), client), prompt(40)) == Reuse(0, 32)


def attention(model):
    return model.model.layers[0].self_attn


def swap_two_rows(model):
    rows = attention(model).k_proj.weight.data
    rows[[0, 1]] = rows[[1, 0]]


EDITS = {
    "new state": lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
    "one element through data": lambda model: attention(model).v_proj.weight.data[3, 5].add_(1),
    "last element": lambda model: attention(model).v_proj.weight.data[-1, -1].add_(1),
    "small tensor": lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(2),
    "rows swapped": swap_two_rows,
    "rope buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "attribute": lambda model: setattr(attention(model), "scaling", 1.0),
    "loose tensor": lambda model: setattr(attention(model), "offset", torch.ones(3)),
    "dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_model_edited_in_memory_moves_to_another_namespace(cached, client, edit):
    checked(cached, prompt(40))
    EDITS[edit](cached.model)
    assert checked(cached, prompt(60)) == Reuse(0, 48)
    assert checked(cached, prompt(60)) == Reuse(48, 0)
    assert checked(CachedModel(tiny_model(), client), prompt(60)) == Reuse(32, 16)


@pytest.mark.parametrize("edit", ["new state", "attribute"])
def test_nothing_is_stored_if_the_model_changes_during_a_request(cached, daemon, edit):
    generate(cached, prompt(20), 20, streamer=OnPut(lambda: EDITS[edit](cached.model)))
    assert cached.last_reuse == Reuse(0, 0)
    assert daemon.dram()["blocks"] == 0


class LowRank(torch.nn.Module):
    """Keeps its scale and its switch in plain attributes, under the names that PEFT uses."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer
        self.down = torch.nn.Linear(base_layer.in_features, 4)
        self.up = torch.nn.Linear(4, base_layer.out_features)
        self.scaling, self._disable_adapters = {"default": 1.0}, False

    def forward(self, x):
        scale = 0 if self._disable_adapters else self.scaling["default"]
        return self.base_layer(x) + scale * self.up(self.down(x))


def test_each_state_of_an_adapter_has_its_own_blocks(cached):
    checked(cached, prompt(40))
    adapter = attention(cached.model).v_proj = LowRank(attention(cached.model).v_proj).eval()
    loaded = []
    for scale, disabled in [(1.0, False), (2.0, False), (1.0, True), (1.0, False)]:
        adapter.scaling["default"], adapter._disable_adapters = scale, disabled
        loaded.append(checked(cached, prompt(40)).loaded_tokens)
    assert loaded == [0, 0, 0, 32]


def test_autocast_has_its_own_blocks(cached):
    checked(cached, prompt(40))
    with torch.autocast("cpu", torch.bfloat16):
        assert checked(cached, prompt(40), 1, tolerance=0) == Reuse(0, 32)
        assert checked(cached, prompt(40), 1, tolerance=0.1) == Reuse(32, 0)
    assert checked(cached, prompt(40)) == Reuse(32, 0)


@pytest.mark.parametrize(
    "changes",
    [{"rope_parameters": DYNAMIC, "max_position_embeddings": 64}, {"rope_parameters": LONGROPE}],
    ids=["dynamic", "longrope"],
)
def test_length_dependent_rope_is_cached_only_below_its_threshold(client, changes):
    def fresh():
        return CachedModel(tiny_model(**changes), client)

    assert checked(fresh(), prompt(40)) == Reuse(0, 32)
    assert checked(fresh(), prompt(40)) == Reuse(32, 0)
    assert checked(fresh(), prompt(40), 50) == Reuse(32, 0)
    assert "RoPE" in checked(fresh(), prompt(100), 1).bypassed
