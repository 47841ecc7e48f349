"""Derives the namespace from the model as it is at each request."""

from typing import Any, NamedTuple

import torch

from ucmd.engine_shims.transformers.settings import settings
from ucmd.engine_shims.transformers.tensors import as_blocks, probe, zeros
from ucmd.engine_shims.transformers.weights import WeightsDigest, model_tensors, write_counts
from ucmd.ipc.client import Client
from ucmd.ipc.kv_cache import KVCache

_REMEMBERED_STATES = 64  # Adapters and autocast may alternate from one request to the next.


class Identity(NamedTuple):
    kv: KVCache  # Of the right namespace, but bound to one spare block.
    samples: list[torch.Tensor]  # Like each layer's keys and values, but for their length.
    write_counts: list[tuple[int, int]]

    def still_describes(self, model: Any) -> bool:
        """Whether the model went unchanged through a request, as far as a quick look tells."""
        return (
            write_counts(model) == self.write_counts and settings(model) == self.kv.namespace.facts
        )


class Identifier:
    def __init__(self, model: Any, client: Client, block_tokens: int) -> None:
        self._model = model
        self._client = client
        self._block_tokens = block_tokens
        self._weights = WeightsDigest()
        self._samples: dict[str, list[torch.Tensor]] = {}

    def identify(self) -> Identity:
        """Raises Bypass if the model's weights or its keys and values cannot be read."""
        writes = write_counts(self._model)
        tensors, facts = model_tensors(self._model), settings(self._model)
        name = f"{self._model.config.model_type}@{self._weights.of(tensors)}"
        state = f"{name} {facts} {self._model.device}"
        samples = self._samples.get(state)
        if samples is None:
            if len(self._samples) >= _REMEMBERED_STATES:
                self._samples.clear()
            samples = self._samples[state] = probe(self._model)
        blocks = as_blocks(zeros(samples, self._block_tokens), self._block_tokens)
        kv = self._client.register(name, blocks, self._block_tokens, facts=facts)
        return Identity(kv, samples, writes)
