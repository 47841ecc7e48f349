"""A worker's pool, which copies the blocks of its rank."""

import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ucmd import Client, KVCache, block_layout
from ucmd.engine_shims.common.versions import UnsupportedEngine
from ucmd.engine_shims.mindie.identity import Identity, shard_name
from ucmd.engine_shims.mindie.keys import block_key, parse_key
from ucmd.engine_shims.mindie.settings import read_settings
from ucmd.engine_shims.mindie.table import SharedTable

_RETRY_SECONDS = 0.05
_PLAIN_NPU_FORMATS = (0, 2)  # NCHW and ND. In the others, strides do not say where the bytes are.


class LoadFailed(RuntimeError):
    """MindIE ignores what `get` returns, and would compute with whatever its blocks held."""


class _Run(NamedTuple):
    """Consecutive blocks of one prompt."""

    parent: bytes | None
    keys: list[bytes]
    block_ids: list[int]


class WorkerPool:
    """`kv_caches` has K and V for each layer. `put` and `get` nest by block, layer, then K and V.

    MindIE can refill that list, so no tensor is kept between calls, where it would hold memory.
    """

    def __init__(self, config_path: str, kv_caches: Sequence[Sequence[Any]]) -> None:
        self._settings, self._layers = read_settings(config_path), kv_caches
        tensors, npu = self._tensors(), sys.modules.get("torch_npu")
        if npu and any(npu.get_npu_format(each) not in _PLAIN_NPU_FORMATS for each in tensors):
            raise UnsupportedEngine("ucmd does not support KV in the NZ format; drop kvPoolConfig")
        self._table = SharedTable(self._settings.server)
        self._identity = Identity(self._settings, self._table)
        self._identity.describe_worker(block_layout(tensors))
        self._client = Client(
            self._settings.options.socket, identity={"engine": "MindIE", "role": "worker"}
        )

    def put(self, keys: Sequence[str], tensors: Sequence[Any]) -> list[bool]:
        """Returns once the tensors may be reused. A fault of the daemon raises nothing."""
        kv, _, runs = self._prepare(keys, tensors, patient=False)
        if kv is None:
            return [False] * len(keys)
        stores = [kv.store(run.keys, run.block_ids, run.parent) for run in runs]
        counts = zip(runs, [store.wait() for store in stores], strict=True)
        return [at < count for run, count in counts for at in range(len(run.keys))]

    def get(self, keys: Sequence[str], tensors: Sequence[Any]) -> list[bool]:
        """Fills every block, or raises LoadFailed. It waits for a daemon that is restarting."""
        kv, blocks, runs = self._prepare(keys, tensors, patient=True)
        deadline = time.monotonic() + self._settings.options.wait_seconds
        while kv and (runs := _load(kv, runs)) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        self._table.count_reads(blocks)
        if lost := sum(len(run.keys) for run in runs):
            cause = "no longer has them" if self._client.connected else "is not running"
            raise LoadFailed(
                f"ucmd could not load {lost} of {len(keys)} blocks that it had reported: the "
                f"daemon {cause}. MindIE cannot recompute them, so the batch must fail"
            )
        return [True] * len(keys)

    def _tensors(self) -> list[Any]:
        """A model with no V has a tensor of one element in its place."""
        return [tensor for layer in self._layers for tensor in layer if tensor.ndim > 1]

    def _prepare(
        self, keys: Sequence[str], tensors: Sequence[Any], patient: bool
    ) -> tuple[KVCache | None, list[int], list[_Run]]:
        parsed = [parse_key(key, self._settings.model_name) for key in keys]
        if len(tensors) != len(keys):
            raise ValueError(f"there are {len(keys)} keys, but tensors for {len(tensors)} blocks")
        if not parsed:
            return None, [], []
        if len({key[1:] for key in parsed}) > 1:
            raise ValueError("the keys of one call must be of one rank")
        blocks, (_, rank, ranks) = [key.block for key in parsed], parsed[0]
        runs: list[_Run] = []
        for at, parent in enumerate(self._table.parents_of(blocks)):
            if at == 0 or parent != blocks[at - 1]:
                runs.append(_Run(None if parent is None else block_key(parent), [], []))
            runs[-1].keys.append(block_key(blocks[at]))
            runs[-1].block_ids.append(self._block_id(tensors[at]))
        if (namespace := self._identity.namespace(ranks, patient)) is None:
            return None, blocks, runs
        return self._client.open(namespace, self._tensors(), shard_name(rank, ranks)), blocks, runs

    def _block_id(self, layers: Sequence[Sequence[Any]]) -> int:
        """The tensors are views of one block of `kv_caches`, or with UCM's plug-in, addresses."""
        pool, first = self._layers[0][0], layers[0][0]
        address = first.data_ptr() if hasattr(first, "data_ptr") else int(first)
        block, rest = divmod(address - pool.data_ptr(), pool.stride(0) * pool.element_size())
        if rest or not 0 <= block < len(pool) or len(layers) != len(self._layers):
            raise ValueError("the tensors must be one block of every layer of kv_caches")
        return int(block)


def _load(kv: KVCache, runs: Sequence[_Run]) -> list[_Run]:
    """Returns what is still missing."""
    loads = [kv.load(run.keys, run.block_ids) for run in runs]
    counts = zip(runs, [load.wait() for load in loads], strict=True)
    return [_Run(None, run.keys[n:], run.block_ids[n:]) for run, n in counts if n < len(run.keys)]
