"""Declares a HiCache host pool as one shard among those of all the server's ranks.

The ranks work the others' shards out for themselves. They cannot ask each other, since a backend
that is attached to a running server is made in one pipeline stage after another.
"""

from typing import Any

import numpy as np
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.runtime_context import process_model_config

from ucmd import BlockLayout, Slice, block_layout
from ucmd.engine_shims.sglang.settings import setting
from ucmd.engine_shims.sglang.splits import first_head

_PARTS = {"MHATokenToKVPoolHost": ("keys", "values"), "MLATokenToKVPoolHost": ("latent",)}
_LAYOUTS = ("layer_first", "page_first", "page_first_direct")


class UnknownSplit(Exception):
    """Says why."""


def shard_name(config: Any, stage: int, rank: int | None) -> str:
    """With no rank, every rank has the same bytes."""
    heads = "every rank" if rank is None else f"rank {rank} of {config.tp_size}"
    context = f"context {config.attn_cp_rank} of {config.attn_cp_size}"
    return f"stage {stage} of {config.pp_size}, {context}, {heads}"


def all_shards(
    config: Any, name: str, host: Any, own: BlockLayout, is_replicated: bool
) -> dict[str, list[BlockLayout]]:
    """Raises UnknownSplit for reasons that are the same on every rank."""
    parts = _PARTS.get(type(host).__name__)
    if parts is None or name not in ("kv", "swa") or host.layout not in _LAYOUTS:
        raise UnknownSplit(f"it is not known how HiCache's pool {name} splits in this layout")
    if setting("nnodes") > 1 or config.attn_cp_size > 1:
        raise UnknownSplit("HiCache runs on several hosts, or with context parallelism")
    if is_replicated != (len(parts) == 1):
        raise UnknownSplit(f"it is not known which ranks have HiCache's pool {name}")
    heads = 1 if is_replicated else int(host.head_num)
    width = own.nbytes // (len(parts) * host.layer_num * host.page_size * heads)
    shards = {}
    for stage, layers in enumerate(_stages(config, host)):
        for rank in [None] if is_replicated else range(config.tp_size):
            start = first_head(heads, rank or 0, 1 if rank is None else config.tp_size)
            layout = _layout(host.layout, parts, layers, (host.page_size, heads, width), start)
            shards[shard_name(config, stage, rank)] = [layout]
    (declared,) = shards[
        shard_name(config, config.pp_rank, None if is_replicated else config.tp_rank)
    ]
    if declared[:2] != own[:2]:
        raise UnknownSplit(f"the pages of HiCache's pool {name} have an unexpected shape")
    return shards


def _stages(config: Any, host: Any) -> list[range]:
    if config.pp_size == 1:
        return [range(host.layer_num)]
    model = process_model_config()
    stages = [
        range(*get_pp_indices(model.num_hidden_layers, stage, config.pp_size))
        for stage in range(config.pp_size)
    ]
    kinds = set(getattr(model.hf_text_config, "layer_types", None) or ())
    is_mixed = model.is_hybrid_swa or kinds - {"full_attention", "sliding_attention"}
    first = host.start_layer
    if is_mixed or stages[config.pp_rank] != range(first, first + host.layer_num):
        raise UnknownSplit("its pipeline stages have layers of several kinds")
    return stages


def _layout(
    order: str, parts: tuple[str, ...], layers: range, shape: tuple[int, int, int], start: int
) -> BlockLayout:
    """Of arrays like those of `page_views`. `shape` is a layer's tokens, heads and bytes."""
    tokens, *head = shape
    if order == "layer_first":
        views = {
            (layer, part): np.empty((1, *shape), np.uint8) for layer in layers for part in parts
        }
        pieces = list(views.values())
    else:
        by_token = order == "page_first"
        outer = (tokens, len(layers)) if by_token else (len(layers), tokens)
        pieces = [np.empty((1, *outer, *head), np.uint8) for _ in parts]
        views = {
            (layer, part): piece[:, :, at] if by_token else piece[:, at]
            for part, piece in zip(parts, pieces, strict=True)
            for at, layer in enumerate(layers)
        }
    slices = [
        Slice(f"{part} of layer {layer}", view, 2, start) for (layer, part), view in views.items()
    ]
    return block_layout([piece.reshape(1, -1) for piece in pieces], slices)
