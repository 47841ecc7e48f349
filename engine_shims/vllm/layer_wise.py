"""Loads that run beside the forward pass of their own request, for the option `layer_wise`."""

from collections.abc import Sequence
from typing import Any

from ucmd import KVCache, Transfer
from ucmd.engine_shims.vllm.groups import Group, Kind
from ucmd.engine_shims.vllm.messages import Load
from ucmd.engine_shims.vllm.releases import recovers_from_synchronous_loads
from ucmd.engine_shims.vllm.settings import refuse

_REMEDY = "drop the option layer_wise"
_STEPS_UNDER_WAY = 2
_PATIENCE_SECONDS = 1.0  # For a load that DRAM did not grant at once. Every request waits for it.


def check_layer_wise(cache: Any, groups: Sequence[Group]) -> None:
    """vLLM learns of a failed load by its block ids, and must find its request from those."""
    if not recovers_from_synchronous_loads():
        refuse("layer_wise before vLLM 0.36, which keeps a failed load's blocks", _REMEDY)
    if len(cache.kv_cache_groups) > 1 or groups[0].kind is not Kind.FULL:
        refuse("layer_wise for a model with windows, states or several cache groups", _REMEDY)


class LayerWiseBudget:
    """In the scheduler: picks the hits that the workers can expect DRAM to grant at once."""

    def __init__(self) -> None:
        self._blocks = 0  # In the step that is being planned.

    def allows(self, kv: KVCache, keys: Sequence[bytes]) -> bool:
        if self._blocks + len(keys) > kv.layer_wise_limit() // _STEPS_UNDER_WAY:
            return False
        tiers = kv.locate(keys)
        # An ordinary load is the faster if a GPU's pool has it all.
        return len(tiers) == len(keys) and "dram" in tiers and set(tiers) <= {"dram", "hbm"}

    def spend(self, blocks: int) -> None:
        self._blocks += blocks

    def end_step(self) -> None:
        self._blocks = 0


class LayerWiseLoads:
    """In a worker: the loads of one forward pass.

    Only some kinds of layer call vLLM's hook before they read their KV. So the first pass shows
    which do, and in what order. The others are layer 0, which is waited for before the pass.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] | None = None
        self._seen: dict[str, None] = {}
        self._loads: list[tuple[Load, Transfer | None]] = []
        self._running: list[Transfer] = []
        self._last: list[Transfer] = []  # A GPU may still be copying them.

    def numbers(self, layers: Sequence[str]) -> list[int]:
        return [(self._numbers or {}).get(layer, 0) for layer in layers]

    def is_learning(self) -> bool:
        return self._numbers is None

    def start(self, kv: KVCache | None, orders: Sequence[Load]) -> None:
        """With no cache they all fail."""
        for order in orders:
            transfer = None
            if kv:
                transfer = kv.load(
                    order.keys, order.block_ids, handoff=order.handoff, layer_wise=True
                )
            self._loads.append((order, transfer))
        for transfer in (transfer for _, transfer in self._loads if transfer):
            if transfer.wait_granted():
                transfer.wait_layer(0)
                self._running.append(transfer)
                continue
            try:
                transfer.wait(_PATIENCE_SECONDS)
            except TimeoutError:
                transfer.cancel()
                transfer.wait()

    def wait_for(self, layer: str) -> None:
        self._seen[layer] = None
        if number := (self._numbers or {}).get(layer):
            for transfer in self._running:
                transfer.wait_layer(number)

    def end_pass(self) -> tuple[list[Load], list[Load], bool]:
        """Returns the loads that were used, those that failed, and whether the numbers are new."""
        seen, self._seen = self._seen, {}
        known, last = self._numbers, len(self._numbers or ())
        unwaited = bool(self._running and known and known.keys() - seen.keys())
        outcomes: tuple[list[Load], list[Load]] = [], []
        for order, transfer in self._loads:
            outcomes[
                not transfer or transfer.wait_layer(last) < len(order.keys) or unwaited
            ].append(order)
        if self._running:
            self._last = self._running
        self._loads, self._running = [], []
        if unwaited or (known is None and seen):
            hooked = [layer for layer in seen if known is None or layer in known]
            self._numbers = {layer: number for number, layer in enumerate(hooked, 1)}
        return *outcomes, self._numbers is not known

    def drain(self) -> None:
        for transfer in self._last:
            transfer.wait()
