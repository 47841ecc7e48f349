"""Sees a worker's weights change, of which vLLM tells a connector nothing.

`reload_weights` first asks each validator among a model's modules, so the layers are given one.
Other writes are found by comparing samples, when the scheduler orders a check.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ucmd.engine_shims.common.weights import Reading, Weights
from ucmd.engine_shims.vllm.messages import Check, Status
from ucmd.engine_shims.vllm.ranks import Ranks
from ucmd.engine_shims.vllm.releases import loaded_models, reload_validator

_PATIENCE_SECONDS = 5.0  # For the other ranks' checks, which they began in the same step.
_NAP_SECONDS = 0.0002


class _ReloadNotice(torch.nn.Module, reload_validator()):  # type: ignore[misc]
    _skip_layerwise_reload = True

    def __init__(self, on_reload: Callable[[], None]) -> None:
        super().__init__()
        # A deep copy of the model would copy a method's object too, but stops at a function.
        self._on_reload: Callable[[], None] = lambda: on_reload()

    def validate_weight_reload(self) -> None:
        self._on_reload()


class _Checking(NamedTuple):
    step: int
    sample: Reading
    checksum: Reading | None


class WeightWatch:
    """Make it once vLLM has warmed the model up. `on_reload` is called before any write."""

    def __init__(
        self, config: Any, ranks: Ranks, layers: Collection[str], on_reload: Callable[[], None]
    ) -> None:
        self._on_reload = on_reload
        self._ranks = ranks
        modules = {config.compilation_config.static_forward_context[name] for name in layers}
        for module in modules:  # A draft model's are among them.
            module.add_module("ucmd_reload_notice", _ReloadNotice(self._reloading))
        models = [m for m in loaded_models() if not modules.isdisjoint(m.modules())]
        self.models = models
        self.unwatched = "" if models else "its model was not made by vLLM's own worker and loaders"
        self._weights = Weights(models, _rewritten_by_vllm(config, models))
        self._sample: bytes | None = self._weights.sample().result()  # None after a reload.
        checksum = None if self._ranks.shares_experts else self._weights.checksum()
        self._first_digest = checksum and checksum.digest()
        self._reloaded = False  # Since the last digest, with no other change after it.
        self._checking: _Checking | None = None
        self._awaited = 0  # The step of a check that some rank may not have passed yet.
        self._checked = 0
        self._digest: str | None = None
        self._seen_changes = self._seen_at = 0
        self.known_changes = 0  # Those that the scheduler's namespace allows for.

    def begin_step(self, step: int, check: Check | None) -> None:
        if check:
            self._begin_check(step, check)
        self._ranks.refresh()
        if (changes := self._ranks.changes()) != self._seen_changes:
            self._seen_changes, self._seen_at = changes, step

    def status(self, step: int, saved: int) -> Status:
        changes = self._ranks.changes()
        since = self._seen_at if changes == self._seen_changes else math.inf
        return Status(step, saved, self._checked, changes, since, self._digest)

    def has_changed(self) -> bool:
        """Whether the scheduler's namespace is for weights that some rank no longer has."""
        return self._ranks.changes() != self.known_changes

    def is_checking(self) -> bool:
        """Never waits. Until it is False, `has_changed` may be behind."""
        if self._checking and self._checking.sample.done():  # The checksum was queued before it.
            self._end_check()
        if self._awaited and not self._checking and self._ranks.have_passed(self._awaited):
            self._awaited = 0
        return bool(self._awaited)

    def wait_for_check(self) -> None:
        self._end_check()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.is_checking() and not self.has_changed() and time.monotonic() < deadline:
            time.sleep(_NAP_SECONDS)

    def _begin_check(self, step: int, check: Check) -> None:
        self._end_check()  # It is a step or more old, so this hardly ever waits.
        self._digest = None
        wants_digest = check is Check.DIGEST and self._reloaded and self._first_digest
        checksum = self._weights.checksum() if wants_digest else None
        self._checking, self._awaited = _Checking(step, self._weights.sample(), checksum), step
        self.is_checking()

    def _end_check(self) -> None:
        if self._checking is None:
            return
        (step, reading, checksum), self._checking = self._checking, None
        sample = reading.result()
        if self._sample is not None and sample != self._sample:
            self._ranks.count_change()
            self._reloaded = False  # What vLLM derived from the weights may no longer fit them.
        else:
            self._ranks.pass_check(step)
            if checksum:
                digest, self._reloaded = checksum.digest(), False
                self._digest = "" if digest == self._first_digest else digest
        self._sample, self._checked = sample, step

    def _reloading(self) -> None:
        self._end_check()
        self._ranks.count_change()
        self._reloaded, self._sample, self._digest = True, None, None
        self._weights.forget()
        self._on_reload()


def _rewritten_by_vllm(config: Any, models: list[torch.nn.Module]) -> set[int]:
    """The addresses of parameters whose bytes change while the weights stay the same."""
    addresses: set[int] = set()
    if config.parallel_config.enable_eplb:  # Experts move between ranks.
        layers = (
            m for model in models for m in model.modules() if hasattr(m, "get_expert_weights")
        )
        addresses.update(each.data_ptr() for layer in layers for each in layer.parameters())
    if config.offload_config.prefetch.offload_group_size:  # Layers take turns in a few buffers.
        users = Counter(each.data_ptr() for model in models for each in model.parameters())
        addresses.update(address for address, count in users.items() if count > 1)
    return addresses
