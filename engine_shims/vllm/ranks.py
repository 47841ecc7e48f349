"""What an engine's workers tell each other directly: their shards, and changes to their weights.

A rank's KV depends on the other ranks' weights too, and it saves that KV before the scheduler hears
of the step. So the workers share counters: in memory on one host, which costs a step nothing, and
otherwise in the store through which torch connects them. A collective would hold a step up.
"""

import mmap
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch.distributed
from vllm.distributed import (
    get_dcp_group,
    get_pp_group,
    get_tensor_model_parallel_rank,
    get_tp_group,
    get_world_group,
)

from ucmd.engine_shims.vllm.hosts import host_of

T = TypeVar("T")
_COLUMNS = 3


class _Place(NamedTuple):
    secret: str
    engine: int
    stage: int
    host: str


def shard_name(config: Any, replicas: int) -> str:
    """Workers that hold the same bytes get the same name."""
    stages = get_pp_group()
    return (
        f"stage {stages.rank_in_group + 1}/{stages.world_size} {place_in_stage(config, replicas)}"
    )


def place_in_stage(config: Any, replicas: int) -> str:
    parallel = config.parallel_config
    heads, ranges = get_tensor_model_parallel_rank() // replicas, parallel.tensor_parallel_size
    name = f"heads {heads + 1}/{ranges // replicas}"
    if parallel.decode_context_parallel_size > 1:
        tokens = get_dcp_group()
        name += f" tokens {tokens.rank_in_group + 1}/{tokens.world_size}"
    return name


class Ranks:
    """Every worker makes one at the same time. Each writes only its own counters."""

    def __init__(self, config: Any) -> None:
        parallel = config.parallel_config
        # The world has the data-parallel engines that share experts. An elastic one starts apart.
        self._group = get_tp_group() if parallel.enable_elastic_ep else get_world_group()
        self.rank: int = self._group.rank_in_group
        engine, stage = parallel.data_parallel_index, get_pp_group().rank_in_group
        places = self._all_gather(_Place(secrets.token_hex(16), engine, stage, host_of(config)))
        self._ours = [rank for rank, place in enumerate(places) if place.engine == engine]
        self.shares_experts = len(self._ours) < len(places)
        # KV depends on the ranks of its own pipeline stage and of earlier ones.
        self._upstream = [rank for rank in self._ours if places[rank].stage <= stage]

        joined, self._changes, self._passed = self._share_memory(places[0].secret, len(places))
        self._store = None
        self._stored_changes = 0
        in_memory = all(joined[rank] for rank in self._ours)
        if not all(self.gather(in_memory)) or len({places[rank].host for rank in self._ours}) > 1:
            store = torch.distributed.distributed_c10d._get_default_store()
            prefix = f"ucmd {places[self._ours[0]].secret}"
            self._store = torch._C._distributed_c10d.PrefixStore(prefix, store)
            self.pass_check(0)

    def gather(self, value: T) -> list[T]:
        """From each worker of this engine. All of the world's workers must call it."""
        values = self._all_gather(value)
        return [values[rank] for rank in self._ours]

    def count_change(self) -> None:
        self._changes[self.rank] += 1
        if self._store:
            self._stored_changes = self._store.add("changes", 1)

    def refresh(self) -> None:
        """Call it as a step begins. A change is made between two steps, or is found by a check."""
        if self._store:
            self._stored_changes = self._store.add("changes", 0)

    def changes(self) -> int:
        return self._stored_changes if self._store else sum(self._changes)

    def pass_check(self, step: int) -> None:
        self._passed[self.rank] = step
        if self._store:
            self._store.set(f"passed {self.rank}", str(step))

    def have_passed(self, step: int) -> bool:
        if not self._store:
            return all(self._passed[rank] >= step for rank in self._upstream)
        passed = self._store.multi_get([f"passed {rank}" for rank in self._upstream])
        self.refresh()
        return min(map(int, passed)) >= step

    def _all_gather(self, value: T) -> list[T]:
        values = [value] * self._group.world_size
        if len(values) > 1:
            torch.distributed.all_gather_object(values, value, self._group.cpu_group)
        return values

    def _share_memory(self, secret: str, count: int) -> Sequence["memoryview[int]"]:
        memory, path = mmap.mmap(-1, 8 * _COLUMNS * count), Path("/dev/shm", f"ucmd-ranks-{secret}")
        if count > 1:
            memory = _map(path, len(memory)) or memory
        columns = [memoryview(memory).cast("q")[n::_COLUMNS] for n in range(_COLUMNS)]
        columns[0][self.rank] = 1
        if count > 1:
            self._group.barrier()
            path.unlink(missing_ok=True)
        return columns


def _map(path: Path, size: int) -> mmap.mmap | None:
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            # A full /dev/shm fails here, not in a write.
            os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError:
        return None
