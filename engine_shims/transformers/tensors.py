"""Translates between a DynamicCache's [1, heads, tokens, dim] tensors and the client's blocks."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, GenerationMixin

from ucmd.engine_shims.transformers.bypass import Bypass

_PROBE_TOKENS = 2

# Later releases of transformers renamed the argument.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


class LoadedLayer(DynamicLayer):
    """A layer whose prefix lies in tensors as long as the prompt, so the rest is added in place."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys[:, :, :tokens], values[:, :, :tokens]
        self._room: tuple[torch.Tensor, torch.Tensor] | None = keys, values

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        room, self._room = self._room, None
        tokens = self.get_seq_length()
        if room is None or tokens + key_states.shape[2] != room[0].shape[2]:
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys, self.values = room
        self.keys[:, :, tokens:] = key_states
        self.values[:, :, tokens:] = value_states
        return room


def probe(model: Any) -> list[torch.Tensor]:
    """Each layer's keys and values for a short prompt. No config gives their shapes reliably."""
    cache = DynamicCache(config=model.config)
    prompt = torch.zeros((1, _PROBE_TOKENS), dtype=torch.long, device=model.device)
    mask = torch.ones_like(prompt)
    with torch.no_grad():
        model(input_ids=prompt, attention_mask=mask, use_cache=True, **{CACHE_ARGUMENT: cache})
    tensors = cache_tensors(cache)
    if not tensors or not all(
        tensor is not None and tensor.ndim == 4 and tensor.shape[::2] == (1, _PROBE_TOKENS)
        for tensor in tensors
    ):
        raise Bypass("the model does not keep one key and one value for each token and layer")
    return tensors


def zeros(like: Sequence[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    return [tensor.new_zeros((1, tensor.shape[1], tokens, tensor.shape[3])) for tensor in like]


def bytes_per_token(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor[:, :, 0].nbytes for tensor in tensors)


def as_blocks(tensors: Sequence[torch.Tensor], block_tokens: int) -> list[torch.Tensor]:
    """Views of the whole blocks, each shaped [blocks, heads, block_tokens, dim]."""
    return [
        tensor[0].unfold(1, block_tokens, block_tokens).permute(1, 0, 3, 2) for tensor in tensors
    ]


def cache_tensors(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def cache_of(config: Any, tensors: Sequence[torch.Tensor], tokens: int) -> DynamicCache:
    """A cache that holds the first `tokens` tokens of the tensors, without copying them."""
    cache = DynamicCache(config=config)
    if tokens:
        pairs = zip(tensors[::2], tensors[1::2], strict=True)
        cache.layers = [LoadedLayer(keys, values, tokens) for keys, values in pairs]
    return cache
