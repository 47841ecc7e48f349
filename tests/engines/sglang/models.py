"""Tiny seeded checkpoints, and prompts."""

import numpy as np
import torch
import transformers

PAGE = 16
WINDOW = 40
LINKER = {"linker": "UcmdLinker", "linker_module_path": "ucmd.engine_shims.sglang"}
STORAGE = {
    "backend_name": "ucmd",
    "module_path": "ucmd.engine_shims.sglang",
    "class_name": "UcmdStorage",
    "hicache_storage_pass_prefix_keys": True,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}


def save_model(folder, kind="llama", seed=0, **changes):
    """Its weights are large enough for the output to depend on every key and value."""
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        eos_token_id=2,
        initializer_range=0.1,
        **changes,
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def prompt(tokens, seed=0):
    """A longer prompt with the same seed begins with the same tokens."""
    return np.random.default_rng(seed).integers(3, 256, tokens).tolist()
