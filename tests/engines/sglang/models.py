"""Tiny seeded checkpoints, and prompts."""

import json

import numpy as np
import torch
import transformers

from support import manual

PAGE = 16
WINDOW = 40
# The manual's flags for each backend, after the model's and the page size. The last is JSON.
LINKER_FLAGS, HICACHE_FLAGS = (
    words[7:] for words in manual.commands("docs/sglang.md", "python -m sglang.launch_server")
)
LINKER, STORAGE = json.loads(LINKER_FLAGS[-1]), json.loads(HICACHE_FLAGS[-1])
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
