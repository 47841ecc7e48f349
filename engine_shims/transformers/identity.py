"""Derives the namespace from the model as it is at each request."""

from typing import Any, NamedTuple

from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.probe import Probe
from ucmd.engine_shims.transformers.settings import settings
from ucmd.engine_shims.transformers.weights import WeightsDigest, model_tensors, write_counts
from ucmd.ipc.client import Client
from ucmd.ipc.kv_cache import KVCache

_REMEMBERED_STATES = 64  # Adapters and autocast may alternate from one request to the next.


class Identity(NamedTuple):
    kv: KVCache  # Of the right namespace, but bound to one block of zeros.
    probe: Probe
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
        self._probes: dict[str, Probe | str] = {}

    def identify(self) -> Identity:
        """Raises Bypass if the model's weights or its cache cannot be read."""
        writes = write_counts(self._model)
        tensors, facts = model_tensors(self._model), settings(self._model)
        name = f"{self._model.config.model_type}@{self._weights.of(tensors)}"
        probe = self._probe(f"{name} {facts} {self._model.device}")
        size = self._block_tokens
        blocks = [group.as_blocks(group.zeros(size), size) for group in probe.groups]
        windows = [group.window for group in probe.groups]
        kv = self._client.register(name, blocks, size, windows=windows, facts=facts)
        return Identity(kv, probe, writes)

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
