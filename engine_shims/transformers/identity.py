"""Derives the namespace from the model as it is at each request."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ucmd.engine_shims.common.identity import known_names
from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.probe import Probe
from ucmd.engine_shims.transformers.settings import parts_of
from ucmd.engine_shims.transformers.weights import (
    Checked,
    WeightsDigest,
    are_unchanged,
    model_tensors,
    write_counts,
)
from ucmd.ipc.client.client import Client
from ucmd.ipc.client.kv_cache import KVCache

_REMEMBERED_STATES = 64  # Adapters and autocast may alternate from one request to the next.


class Identity(NamedTuple):
    kv: KVCache  # Of the right namespace, but bound to one block of zeros.
    probe: Probe
    write_counts: list[tuple[int, int]]
    weights: list[Checked]

    def still_describes(self, model: Any, reads: Callable[[Tensor], bool] | None = None) -> bool:
        """Whether the model has not changed. It reads the weights that `reads` picks, or all."""
        weights = [each for each in self.weights if reads is None or reads(each.tensor)]
        try:
            facts = parts_of(model).facts
        except Bypass:
            return False
        is_alike = facts == self.kv.namespace.facts and write_counts(model) == self.write_counts
        return is_alike and are_unchanged(weights)


class Identifier:
    def __init__(self, model: Any, client: Client, block_tokens: int) -> None:
        self._model = model
        self._client = client
        self._block_tokens = block_tokens
        self._weights = WeightsDigest()
        self._probes: dict[str, Probe | str] = {}

    def identify(self) -> Identity:
        """Raises Bypass if the model's weights or its cache cannot be read."""
        writes = write_counts(self._model)
        digest, weights = self._weights.of(model_tensors(self._model))
        name, parts = f"{self._model.config.model_type}@{digest}", parts_of(self._model)
        probe = self._probe(f"{name} {parts.facts} {self._model.device}")
        size = self._block_tokens
        blocks = [group.as_blocks(group.zeros(size), size) for group in probe.groups]
        windows = [group.window for group in probe.groups]
        names = known_names([], str(self._model.config.name_or_path))
        kv = self._client.register(
            name, blocks, size, windows=windows, facts=parts.facts, names=names, labels=parts.labels
        )
        return Identity(kv, probe, writes, weights)

    def _probe(self, state: str) -> Probe:
        outcome = self._probes.get(state)
        if outcome is None:
            if len(self._probes) >= _REMEMBERED_STATES:
                self._probes.clear()
            try:
                outcome = Probe(self._model, self._block_tokens)
            except Bypass as bypass:
                outcome = str(bypass)
            self._probes[state] = outcome
        if isinstance(outcome, str):
            raise Bypass(outcome)
        return outcome
