"""Sorts the tensors of a model's cache into the client's groups, and makes caches from them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import DynamicLayer

from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.cache import LoadedLayer, RecordingCache
from ucmd.engine_shims.transformers.tensors import Tensors, as_blocks, zeros

_STATE_FIELDS = ("conv_states", "recurrent_states")


class Slot(NamedTuple):
    """Where a cache keeps one tensor."""

    layer: int
    field: str
    state: int | None = None  # A recurrent layer may have several. None for keys and values.

    def read(self, cache: Any) -> torch.Tensor:
        value = getattr(cache.layers[self.layer], self.field)
        tensor: torch.Tensor = value if self.state is None else value[self.state]
        return tensor


class Group(NamedTuple):
    window: int | None  # In blocks.
    recurrent: bool
    slots: list[Slot]
    samples: Tensors  # Like one row of each slot, but for the number of tokens.

    def read(self, cache: Any) -> Tensors:
        return [slot.read(cache) for slot in self.slots]

    def zeros(self, tokens: int, rows: int = 1) -> Tensors:
        if self.recurrent:
            return [sample.new_zeros((rows, *sample.shape[1:])) for sample in self.samples]
        return zeros(self.samples, tokens, rows)

    def as_blocks(self, tensors: Tensors, block_tokens: int) -> Tensors:
        """A recurrent group's rows are its blocks: each is a checkpoint."""
        return tensors if self.recurrent else as_blocks(tensors, block_tokens)


def groups_of(cache: Any, tokens: int, block_tokens: int) -> list[Group]:
    """The groups of a cache that has seen `tokens` tokens. No config gives the shapes reliably."""
    kinds: dict[tuple[bool, int], list[Slot]] = defaultdict(list)
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:  # Some layers read another's, and have none.
            window = layer.sliding_window if layer.is_sliding else 0
            if any(t.ndim != 4 or t.shape[::2] != (1, tokens) for t in (layer.keys, layer.values)):
                raise Bypass("the model does not keep one key and one value for each token")
            kinds[False, -(-window // block_tokens)] += Slot(number, "keys"), Slot(number, "values")
        for slot in _state_slots(number, layer):
            if slot.read(cache).shape[:1] != (1,):
                raise Bypass("the model does not keep one recurrent state for each prompt")
            kinds[True, 1].append(slot)
    if not kinds:
        raise Bypass("the model keeps nothing in its cache")
    return [
        Group(window or None, recurrent, slots, [slot.read(cache) for slot in slots])
        for (recurrent, window), slots in sorted(kinds.items())
    ]


def cache_of(
    config: Any,
    groups: Sequence[Group],
    contents: Sequence[Tensors],
    tokens: int,
    wait: Callable[[int], None] | None = None,
) -> RecordingCache:
    """A cache that has seen `tokens` tokens, with these tensors in each group.

    Those of full attention begin with the tokens, and are not copied. A window's end with them.
    `wait` returns once a layer's tensors of full attention are filled.
    """
    cache = RecordingCache(config)
    for group, tensors in zip(groups, contents, strict=True):
        if group.recurrent:
            for slot, state in zip(group.slots, tensors, strict=True):
                _restore_state(cache.layers[slot.layer], slot, state, tokens)
            continue
        for slot, keys, values in zip(group.slots[::2], tensors[::2], tensors[1::2], strict=True):
            layer: Any = cache.layers[slot.layer]
            if group.window:
                layer.update(keys, values)
                layer.cumulative_length = tokens
            elif type(layer) is DynamicLayer:
                cache.layers[slot.layer] = LoadedLayer(
                    keys, values, tokens, wait and partial(wait, slot.layer)
                )
            else:
                if wait:
                    wait(slot.layer)
                layer.update(keys[:, :, :tokens], values[:, :, :tokens])
    return cache


def _state_slots(number: int, layer: Any) -> Iterator[Slot]:
    for field in _STATE_FIELDS:
        for state, tensor in getattr(layer, field, {}).items():
            if tensor is not None:
                yield Slot(number, field, state)


def _restore_state(layer: Any, slot: Slot, state: torch.Tensor, tokens: int) -> None:
    if slot.field == "conv_states":
        layer.update_conv_state(state, state_idx=slot.state)
    else:
        layer.update_recurrent_state(state, state_idx=slot.state)
        layer.has_previous_state[slot.state] = True
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(tokens)
