"""The DynamicCache that a call runs with."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, GenerationMixin

# Later releases of transformers renamed the argument.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


class LoadedLayer(DynamicLayer):
    """A layer whose prefix lies in tensors as long as the prompt, so the rest is added in place.

    The prefix may still be arriving. `wait` is called before it is first read.
    """

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, tokens: int, wait: Callable[[], None] | None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys, values)
        self._room: tuple[torch.Tensor, torch.Tensor] | None = keys, values
        self._tokens, self._wait = tokens, wait
        del self.keys, self.values  # So that reading either comes to `__getattr__`.

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values") or self._room is None:
            raise AttributeError(name)
        self._arrive()
        return vars(self)[name]

    def get_seq_length(self) -> int:
        return super().get_seq_length() if "keys" in vars(self) else self._tokens

    def _arrive(self) -> None:
        if self._wait:
            self._wait()
        self._wait = None
        for name, tensor in zip(("keys", "values"), self._room or (), strict=False):
            vars(self).setdefault(name, tensor[:, :, : self._tokens])

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._arrive()
        room, self._room = self._room, None
        tokens = self.get_seq_length()
        if room is None or room[0].shape[::2] != (len(key_states), tokens + key_states.shape[2]):
            return super().update(key_states, value_states, *args, **kwargs)
        self.keys, self.values = room
        self.keys[:, :, tokens:] = key_states
        self.values[:, :, tokens:] = value_states
        return room


class RecordingCache(DynamicCache):
    """Keeps the new keys and values of sliding layers, which forget all but their window."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self._record: dict[tuple[int, str], list[torch.Tensor]] | None = defaultdict(list)

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        result = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if self._record is not None and getattr(self.layers[layer_idx], "is_sliding", False):
            # A view would keep the whole of a fused projection alive.
            self._record[layer_idx, "keys"].append(key_states.clone())
            self._record[layer_idx, "values"].append(value_states.clone())
        return result

    def end_recording(self) -> dict[tuple[int, str], torch.Tensor]:
        """What was recorded, by layer and field. From now on this is an ordinary cache."""
        record, self._record = self._record or {}, None
        return {slot: torch.cat(record.pop(slot), dim=2).contiguous() for slot in list(record)}
