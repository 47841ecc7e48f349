"""Says which heads of each layer a worker has, so that engines of other parallel sizes share.

A layer whose split is not known is declared whole, under a name that has the worker's place in it.
Engines then share it across pipeline splits only.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

from ucmd import BlockLayout, Slice, block_layout

_PER_HEAD_FORMATS = ("NONE", "FP8_PER_TENSOR")


class _UnknownSplit(Exception):
    """Says why."""


class Splits:
    """`formats` has what gives each layer's bytes their meaning, beyond shape and dtype."""

    def __init__(
        self,
        config: Any,
        models: Sequence[torch.nn.Module],
        specs: Mapping[str, Any],
        formats: Mapping[str, str],
        place: str,
    ) -> None:
        parallel = config.parallel_config
        self._ranks: int = parallel.tensor_parallel_size
        self._rank: int = get_tensor_model_parallel_rank()
        self._splits_tokens = parallel.decode_context_parallel_size > 1
        self._modules = config.compilation_config.static_forward_context
        self._parents = {
            child: parent
            for model in models
            for parent in model.modules()
            for child in parent.children()
        }
        self._specs, self._formats, self._place = specs, formats, place
        self.obstacle = ""  # Why engines of other tensor-parallel sizes cannot share.

    def layout(self, layers: Sequence[str], tensors: Sequence[torch.Tensor]) -> BlockLayout:
        slices: list[Slice] = []
        for layer, tensor in zip(layers, tensors, strict=True):
            spec = self._specs[layer]
            name = f"{layer}, {type(spec).__name__} of {self._formats[layer]}"
            try:
                slices += self._slices(name, layer, spec, tensor)
            except _UnknownSplit as reason:
                self.obstacle = str(reason)
                slices.append(Slice(f"{name}, {self._place}", tensor))
        return block_layout(tensors, slices)

    def _slices(self, name: str, layer: str, spec: Any, tensor: torch.Tensor) -> list[Slice]:
        if self._splits_tokens:
            raise _UnknownSplit("decode context parallelism splits a block's tokens")
        if isinstance(spec, MambaSpec):
            return list(self._state_slices(name, spec, tensor))
        if not isinstance(spec, AttentionSpec):
            raise _UnknownSplit(f"vLLM does not say how a {type(spec).__name__} splits")
        most = getattr(spec, "max_tp_shards", None)
        if most == 1 or (most is None and isinstance(spec, MLAAttentionSpec)):
            return [Slice(name, tensor)]  # Every rank has all of it, so its format is no matter.
        if spec.kv_quant_mode.name not in _PER_HEAD_FORMATS:
            raise _UnknownSplit(
                f"the KV format {spec.kv_quant_mode.name} is not known to split by head"
            )
        is_packed = spec.num_head_slots is not None or spec.state_content_bytes is not None
        if is_packed or tensor.ndim < 4 or tensor.shape[-3] != spec.num_kv_heads:
            raise _UnknownSplit(f"{self._formats[layer]} packs the KV in a way of its own")
        replicas = self._replicas(most) if most else self._head_replicas(layer, spec.num_kv_heads)
        return [Slice(name, tensor, tensor.ndim - 3, self._rank // replicas * spec.num_kv_heads)]

    def _state_slices(self, name: str, spec: Any, page: torch.Tensor) -> Iterator[Slice]:
        if getattr(spec, "tp_replicated", False):
            yield Slice(name, page)
            return
        is_plain = page.ndim == 4 and page.element_size() == 1 and page[0].is_contiguous()
        if not (getattr(spec, "component_specs", ()) and is_plain):
            raise _UnknownSplit("this vLLM does not say how the model's recurrent state splits")
        views = spec.slice_for_tp_transfer(page).items()
        for (part, view), component in zip(views, _leaves(spec), strict=True):
            replicas = self._replicas(component.max_tp_shards or self._ranks)
            yield Slice(f"{name}, {part}", view, 1, self._rank // replicas * view.shape[1])

    def _replicas(self, most_shards: int) -> int:
        if max(self._ranks, most_shards) % min(self._ranks, most_shards):
            raise _UnknownSplit(f"{most_shards} groups do not divide over {self._ranks} ranks")
        return max(self._ranks // most_shards, 1)

    def _head_replicas(self, layer: str, heads: int) -> int:
        """Only the projection that makes a layer's KV knows, since layers may differ in heads.

        Without one, each rank is taken to have heads of its own. If they are in fact replicas, the
        model then seems to have more heads at each size, and shares with no other size.
        """
        parent = self._parents.get(self._modules[layer])
        siblings = parent.children() if parent and heads == 1 else ()
        projections: list[Any] = [m for m in siblings if hasattr(m, "num_kv_head_replicas")]
        if len(projections) != 1:
            return 1
        fits = (projections[0].tp_size, projections[0].num_kv_heads) == (self._ranks, heads)
        return int(projections[0].num_kv_head_replicas) if fits else 1


def _leaves(spec: Any) -> Iterator[Any]:
    for component in spec.components.values():
        yield from _leaves(component) if hasattr(component, "components") else [component]
