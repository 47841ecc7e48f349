"""Tiny seeded transformers models, which need no network, and a check of two processes."""

import contextlib

import numpy as np
import torch
import transformers

from support.child import Child
from ucmd import Client, block_hashes
from ucmd.ctl.private_daemon import private_daemon
from ucmd.engine_shims.transformers import CachedModel, Reuse
from ucmd.engine_shims.transformers.identity import Identifier

TOLERANCE = 1e-4
VOCABULARY = 256

_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
HYBRIDS = {
    "mistral": {"sliding_window": 40},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 40,
        "head_dim": 16,
    },
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 32,
        **_MAMBA2,
    },
    "mamba2": {"num_heads": 4, "head_dim": 32, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "falcon_h1": {"mamba_d_ssm": 128, **_MAMBA2},  # Attention and a state in the same layer.
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "first_k_dense_replace": 2,
    },
}


class OnPut(transformers.generation.BaseStreamer):
    """Acts when the first new token comes."""

    def __init__(self, action):
        self.action, self.puts = action, 0

    def put(self, tokens):
        self.puts += 1
        if self.puts == 2:
            self.action()

    def end(self):
        pass


def tiny_model(kind="llama", seed=0, device="cpu", **changes):
    """Its weights are large enough for the logits to depend on every key and value."""
    options = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "bos_token_id": 1,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(kind, **options | changes)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def prompt(tokens, seed=0, device="cpu"):
    """A longer prompt with the same seed begins with the same tokens."""
    ids = np.random.default_rng(seed).integers(2, VOCABULARY, tokens)
    return torch.tensor(ids, device=device)[None]


def generate(model, ids, new_tokens=4, **options):
    """Runs a model or a CachedModel, and keeps the logits."""
    torch.manual_seed(0)
    return model.generate(
        ids, max_new_tokens=new_tokens, return_dict_in_generate=True, output_logits=True, **options
    )


def logits(output):
    return torch.stack(output.logits).cpu().numpy()


def distance(ours, theirs):
    return np.abs(ours - theirs).max()


def checked(cached, ids, new_tokens=4, tolerance=TOLERANCE, salt=None, **options):
    """Generates with and without the cache, compares, and returns what the cache did."""
    ours = generate(cached, ids, new_tokens, salt=salt, **options)
    plain = generate(cached.model, ids, new_tokens, **options)
    assert distance(logits(ours), logits(plain)) <= tolerance
    assert torch.equal(ours.sequences, plain.sequences)
    return cached.last_reuse


def store_zeros(model, client, ids, salt):
    """Stores blocks of zeros as if the model had computed them for these tokens."""
    zeros = Identifier(model, client, 16).identify().kv
    keys = block_hashes(ids[0], 16, salt)
    assert zeros.store(keys, [[0] * len(keys) for _ in zeros.namespace.windows]).wait() == len(keys)


def _compute_prefix(pipe, socket, device):
    torch.set_num_threads(1)
    model = tiny_model(device=device)
    with Client(socket, required=True) as client:
        cached = CachedModel(model, client)
        generate(cached, prompt(100, device=device))
        store_zeros(model, client, prompt(100, device=device), "zeroed")
    return cached.last_reuse, logits(generate(model, prompt(120, device=device)))


def _reuse_prefix(pipe, socket, device):
    torch.set_num_threads(1)
    with Client(socket, required=True) as client:
        cached = CachedModel(tiny_model(device=device), client)
        control = logits(generate(cached, prompt(120, device=device), salt="zeroed"))
        warm = logits(generate(cached, prompt(120, device=device)))
    return cached.last_reuse, warm, control


def _in_child(function, *arguments):
    with contextlib.ExitStack() as stack:
        child = Child(function, *arguments)
        stack.callback(child.kill)
        return child.receive()


def check_two_processes(device):
    """One process computes a prefix on the device, and another continues from it there."""
    with private_daemon("--dram", "64M") as socket:
        first, cold = _in_child(_compute_prefix, socket, device)
        second, warm, control = _in_child(_reuse_prefix, socket, device)
    assert first == Reuse(loaded_tokens=0, stored_tokens=96), first
    assert second == Reuse(loaded_tokens=96, stored_tokens=16), second
    assert distance(warm, cold) < TOLERANCE, distance(warm, cold)
    assert distance(control, cold) > 100 * TOLERANCE, distance(control, cold)
