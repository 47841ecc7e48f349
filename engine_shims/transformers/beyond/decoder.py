"""Runs a model's own layers, one at a time, on any tokens and with any attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ucmd.engine_shims.common.layer_kv import Attend, LayerKV
from ucmd.engine_shims.common.rotation import Rotation
from ucmd.engine_shims.transformers.beyond.shallow_copy import shallow, with_attention
from ucmd.engine_shims.transformers.bypass import Bypass

_IMPLEMENTATION = "ucmd"
_UNSERVED_OPTIONS = ("softcap", "s_aux", "sliding_window", "position_bias")


class Decoder:
    """Hidden states are shaped [tokens, size]. Positions are on the CPU."""

    def __init__(self, model: Any) -> None:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # Under PEFT.
        self._model = with_attention(inner, _IMPLEMENTATION)
        self._body = self._model.base_model
        if not all(hasattr(self._body, part) for part in ("layers", "rotary_emb", "norm")):
            raise Bypass("the model is not a stack of layers with RoPE, as Llama is")
        self._embedder = shallow(self._body, layers=torch.nn.ModuleList(), norm=torch.nn.Identity())
        self.device: torch.device = model.device
        self.layers = range(model.config.num_hidden_layers)

    def weights_of(self, layer: int) -> Callable[[Tensor], bool]:
        """Picks a layer's weights. Those that are in no layer go with the first."""
        own = _tensor_ids(self._body.layers[layer])
        if layer:
            return lambda tensor: id(tensor) in own
        later = _tensor_ids(self._body.layers) - own
        return lambda tensor: id(tensor) not in later

    def embed(self, ids: Tensor) -> Tensor:
        output = self._embedder(input_ids=ids[None].to(self.device), use_cache=False)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def run(self, layer: int, hidden: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        position_ids = positions[None].to(self.device)
        output: Tensor = self._body.layers[layer](
            hidden[None],
            position_ids=position_ids,
            position_embeddings=self._body.rotary_emb(hidden, position_ids),
            ucmd_attend=attend,
        )
        return output[0]

    def project(self, layer: int, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, without the cost of its attention and its MLP."""

        def stop(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            raise _Projected(keys, values)

        try:
            self.run(layer, hidden, positions, stop)
        except _Projected as projected:
            keys, values = projected.args
            return keys, values
        raise Bypass(f"layer {layer} does not use transformers' attention interface")

    def kv_after(self, ids: Tensor, positions: Tensor, attends: Sequence[Attend]) -> LayerKV:
        """Runs a layer with each of `attends`, and returns the next one's keys and values."""
        hidden = self.embed(ids)
        for layer, attend in enumerate(attends):
            hidden = self.run(layer, hidden, positions, attend)
        return LayerKV(*self.project(len(attends), hidden, positions))

    def rotation(self, positions: Tensor) -> Rotation:
        """What moves queries or keys on by these numbers of positions, which may be negative."""
        rotary = self._body.rotary_emb
        cos, sin = rotary(torch.empty(0, device=self.device), positions[None].to(self.device))
        return Rotation(*(each[0].chunk(2, 1)[0] / rotary.attention_scaling for each in (cos, sin)))

    def model_over(self, feed: Callable[[Tensor], Tensor]) -> Any:
        """The model, with `feed` in place of its layers: from new ids to the last hidden state."""
        body = shallow(self._body, layers=torch.nn.ModuleList([_Given()]))

        def compute(_: Any, args: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            ids = options["input_ids"]
            last = {"input_ids": ids[:, -1:], "position_ids": None, "attention_mask": None}
            return args, {**options, **last, "ucmd_hidden": feed(ids[0].cpu())[None]}

        body.register_forward_pre_hook(compute, with_kwargs=True)
        return shallow(self._model, **{self._model.base_model_prefix: body})


class _Projected(Exception):
    pass


class _Given(torch.nn.Module):
    def forward(self, *_: Any, ucmd_hidden: Tensor, **__: Any) -> Tensor:
        return ucmd_hidden


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Any,
    *,
    ucmd_attend: Attend,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name in _UNSERVED_OPTIONS:
        if options.get(name) is not None:
            raise Bypass(f"the model's attention takes {name}")
    result = ucmd_attend(queries[0], keys[0], values[0], scaling or queries.shape[-1] ** -0.5)
    return result.transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


def _tensor_ids(module: Any) -> set[int]:
    return set(map(id, (*module.parameters(), *module.buffers())))
