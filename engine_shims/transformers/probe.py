"""Finds out, from a few tokens, what a model caches and whether it can continue from a copy."""

from functools import cached_property
from typing import Any

import torch

from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.cache import RecordingCache
from ucmd.engine_shims.transformers.forward import advance
from ucmd.engine_shims.transformers.groups import Group, cache_of, groups_of
from ucmd.engine_shims.transformers.tensors import Tensors

_SHAPE_TOKENS = 2
_PROMPT = (11, 47, 23, 59, 5, 31, 17, 41, 53, 29, 13)
_FIRST_PART, _PADDING = 8, 5
# Relative errors. A lost state or a shifted position gives several times the largest of these.
_ROUNDING = {torch.bfloat16: 0.1, torch.float16: 0.02}
_FLOAT32_ROUNDING = {"cpu": 1e-4, "cuda": 5e-3}  # GPU kernels may use TF32.


class Probe:
    """Raises Bypass if the model's cache cannot be stored, or a restored one is not as good."""

    def __init__(self, model: Any, block_tokens: int) -> None:
        self._model = model
        self._prompt = torch.tensor(_PROMPT) % model.config.vocab_size
        try:
            cache, _ = self._run(self._prompt[:_SHAPE_TOKENS])
            self.groups: list[Group] = groups_of(cache, _SHAPE_TOKENS, block_tokens)
            plain = [(group.window, len(group.slots)) for group in self.groups]
            if plain != [(None, 2 * len(cache.layers))] and not self._continues():
                raise Bypass("the model gives another result when it continues from its cache")
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise Bypass(f"the model cannot continue from a DynamicCache: {error}") from error

    @cached_property
    def ignores_padding(self) -> bool:
        """Whether a prompt leaves the same cache behind with left padding as without."""
        if getattr(self._model.config, "attention_chunk_size", None):
            return False  # Llama 4 scales queries by their column, but only in long prompts.
        padded = torch.cat([self._prompt[:_PADDING], self._prompt])
        return self._agree(self._run(padded, _PADDING), self._run(self._prompt))

    def _continues(self) -> bool:
        first, _ = self._run(self._prompt[:_FIRST_PART])
        whole = self._run(self._prompt)  # In between, it overwrites any state kept elsewhere.
        contents = [group.read(first) for group in self.groups]
        cache = cache_of(self._model.config, self.groups, contents, _FIRST_PART)
        if cache.get_seq_length() != _FIRST_PART:  # `generate` goes by this.
            return False
        return self._agree((cache, advance(self._model, cache, self._prompt, _FIRST_PART)), whole)

    def _run(self, ids: torch.Tensor, padding: int = 0) -> tuple[RecordingCache, torch.Tensor]:
        cache = RecordingCache(self._model.config)
        return cache, advance(self._model, cache, ids, 0, padding)

    def _agree(self, *runs: tuple[RecordingCache, torch.Tensor]) -> bool:
        ours, theirs = ([logits, *self._first_layers(cache)] for cache, logits in runs)
        device = self._model.device.type
        dtypes = [tensor.dtype for tensor in theirs] + [self._model.dtype]
        tolerance = max(_ROUNDING.get(dtype, _FLOAT32_ROUNDING[device]) for dtype in dtypes)
        return all(
            (a.double() - b.double()).norm() <= tolerance * b.double().norm()
            for a, b in zip(ours, theirs, strict=True)
        )

    def _first_layers(self, cache: RecordingCache) -> Tensors:
        """The end of each group's first layer, where rounding has had the least time to grow."""
        return [
            slot.read(cache) if group.recurrent else slot.read(cache)[:, :, -len(_PROMPT) :]
            for group in self.groups
            for slot in group.slots
            if slot.layer == group.slots[0].layer
        ]
