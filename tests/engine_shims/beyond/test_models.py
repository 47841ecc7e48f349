"""Which models and calls the techniques serve, and that they leave a model as it was."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from beyond.helpers import at_steps, exact
from support.tiny_model import HYBRIDS, checked, distance, generate, logits, prompt, tiny_model
from ucmd.engine_shims.transformers import Blend, CachedModel, Offload, ReRoPE, Sparse

AT_THEIR_LIMITS = {
    "blend": Blend([20, 30], recompute=1),
    "sparse": Sparse(budget=1),
    "offload": Offload(),
    "rerope": ReRoPE(),
}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
SERVED = {
    "yarn": ("llama", {"rope_parameters": YARN}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 2}),
    "granite": ("granite", {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
}
UNROTATED = {
    "cohere": {},
    "deepseek_v3": HYBRIDS["deepseek_v3"],
    "smollm3": {"no_rope_layers": [1, 0]},
}
REFUSED = {
    "gpt2": ({}, "GPT2LMHeadModel: the model is not a stack of layers with RoPE"),
    "mistral": (HYBRIDS["mistral"], "MistralForCausalLM: the model has sliding-window or"),
    "lfm2": (HYBRIDS["lfm2"], "Lfm2ForCausalLM: the model has sliding-window or recurrent"),
    "gemma2": ({"layer_types": ["full_attention"] * 2}, "Gemma2ForCausalLM: .* takes softcap"),
    "llama": ({"rope_parameters": DYNAMIC, "max_position_embeddings": 62}, "RoPE depends on"),
}


@pytest.fixture(params=AT_THEIR_LIMITS)
def technique(request):
    return AT_THEIR_LIMITS[request.param]


@pytest.mark.parametrize("name", SERVED)
def test_other_models_are_served(client, technique, name):
    kind, changes = SERVED[name]
    cached = CachedModel(tiny_model(kind, **changes), client)
    exact(cached, prompt(60), technique, 2)
    assert exact(cached, prompt(60), technique, 2).loaded_tokens >= 48


@pytest.mark.parametrize("kind", UNROTATED)
def test_another_rotation_is_refused_where_it_matters(client, technique, kind):
    cached = CachedModel(tiny_model(kind, **UNROTATED[kind]), client)
    if isinstance(technique, Blend | ReRoPE):
        with pytest.raises(ValueError, match="ForCausalLM: the model does not rotate"):
            generate(cached, prompt(60), technique=technique)
    else:
        exact(cached, prompt(60), technique)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_cannot_be_served_is_refused_by_name(client, technique, kind):
    changes, reason = REFUSED[kind]
    cached = CachedModel(tiny_model(kind, **changes), client)
    with pytest.raises(ValueError, match=f"{type(technique).__name__} cannot serve .*{reason}"):
        generate(cached, prompt(60), technique=technique)


def test_a_call_that_cannot_be_served_is_refused(cached, technique):
    with pytest.raises(ValueError, match="one prompt at a time"):
        generate(cached, prompt(60).expand(2, -1), technique=technique)
    with pytest.raises(ValueError, match="beam search"):
        generate(cached, prompt(60), technique=technique, num_beams=2)
    with pytest.raises(TypeError, match="technique must be a Blend"):
        generate(cached, prompt(60), technique=type(technique))


def test_bfloat16_is_served(client, technique):
    cached = CachedModel(tiny_model().bfloat16(), client)
    ours = [logits(generate(cached, prompt(60), 2, technique=technique)) for _ in range(2)]
    assert max(distance(each, logits(generate(cached.model, prompt(60), 2))) for each in ours) < 0.1


def test_a_hook_on_the_head_still_runs(cached, technique):
    cached.model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    exact(cached, prompt(60), technique)


def test_sampling_gives_the_models_own_tokens(cached, technique):
    ours = generate(cached, prompt(60), 8, technique=technique, do_sample=True)
    assert torch.equal(ours.sequences, generate(cached.model, prompt(60), 8, do_sample=True)[0])


def test_the_model_serves_others_meanwhile(cached, technique):
    generate(cached, prompt(40, 1))
    with ThreadPoolExecutor(1) as pool:

        def another_request():
            assert pool.submit(checked, cached, prompt(40, 1)).result().loaded_tokens == 32

        exact(cached, prompt(60), technique, **at_steps({2: another_request}))


def test_weights_changed_during_a_reply_poison_nothing(cached, technique):
    weight = cached.model.model.layers[0].self_attn.k_proj.weight
    chat = generate(cached, prompt(60), 24, technique=technique, **at_steps({1: weight.neg_}))[0]
    with torch.no_grad():
        weight.neg_()
    exact(cached, chat, technique)
