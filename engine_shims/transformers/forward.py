"""Runs the model on part of a prompt, with the inputs that `generate` would give it."""

import inspect
from typing import Any

import torch

from ucmd.engine_shims.transformers.cache import CACHE_ARGUMENT


@torch.no_grad()
def advance(
    model: Any, cache: Any, ids: torch.Tensor, start: int, padding: int = 0
) -> torch.Tensor:
    """Adds `ids[start:]` to a cache that has `ids[:start]`, and returns the last token's logits."""
    ids = ids[None].to(model.device)
    mask = torch.ones_like(ids)
    mask[:, :padding] = 0
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # Under PEFT.
    accepted = inspect.signature(inner.forward).parameters
    optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, start:], "logits_to_keep": 1}
    output = model(
        input_ids=ids[:, start:],
        attention_mask=mask,
        use_cache=True,
        return_dict=True,
        **{CACHE_ARGUMENT: cache},
        **{name: value for name, value in optional.items() if name in accepted},
    )
    logits: torch.Tensor = output.logits[0, -1]
    return logits
