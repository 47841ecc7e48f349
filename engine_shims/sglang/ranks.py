"""Divides a namespace into shards among the ranks of one attention group."""

import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ucmd import BlockLayout, Slice, block_layout
from ucmd.engine_shims.common.identity import this_host
from ucmd.engine_shims.sglang.pools import Pool

_REPLICATED = "every rank"


class Shard(NamedTuple):
    name: str
    tensors: list[list[torch.Tensor]]  # For each pool. Empty for one that is in another shard.
    writes: bool
    layers: list[list[int]]  # Of each of those tensors.


class Ranks(NamedTuple):
    own: list[Shard]
    layouts: dict[str, list[BlockLayout | None]]  # Of every shard on this host.
    secret: str  # Known to the ranks of this engine alone.
    unsplit: str  # Why servers of other sizes cannot share, if they cannot.
    group: Any
    is_first: bool  # Of those on this host.

    def all_agree(self, vote: bool) -> bool:
        """A collective."""
        votes = torch.tensor([int(vote)])
        if self.group and dist.get_world_size(self.group) > 1:
            dist.all_reduce(votes, dist.ReduceOp.MIN, self.group)
        return bool(votes.item())


class _Member(NamedTuple):
    host: str
    layouts: dict[str, list[BlockLayout | None]]
    secret: str


def meet_ranks(params: Any, pools: Mapping[str, Pool]) -> Ranks:
    """A collective. Each host's daemon keeps its own ranks' shards; SGLang intersects the hits."""
    group = params.attn_tp_cache_group or params.tp_cache_group
    rank, size = (dist.get_rank(group), dist.get_world_size(group)) if group else (0, 1)
    place, unsplit, by_pool = f"rank {rank} of {size}", "", []
    for name, pool in pools.items():
        if (slices := pool.slices(name, rank, size)) is None:
            unsplit = f"SGLang does not say how its pool {name} ({pool.packing}) splits by head"
            slices = [
                Slice(f"{name}, {pool.packing}, {place}, tensor {number}", tensor)
                for number, tensor in enumerate(pool.tensors)
            ]
        by_pool.append((_REPLICATED if pool.replicated else place, pool, slices))
    layouts = {
        shard: [
            block_layout(pool.tensors, slices) if its == shard else None
            for its, pool, slices in by_pool
        ]
        for shard in (_REPLICATED, place)
        if any(its == shard for its, _, _ in by_pool)
    }
    this = _Member(this_host(), layouts, secrets.token_hex(16))
    members = [this] * size
    if size > 1:
        dist.all_gather_object(members, this, group)
    local = [member for member in members if member.host == this.host]
    own = [
        Shard(
            shard,
            [pool.tensors if its == shard else [] for its, pool, _ in by_pool],
            shard != _REPLICATED or local[0] == this,
            [pool.layers or [0] * len(pool.tensors) for pool in pools.values()],
        )
        for shard in layouts
    ]
    all_layouts = {name: layout for member in local for name, layout in member.layouts.items()}
    return Ranks(own, all_layouts, local[0].secret, unsplit, group, local[0] == this)
