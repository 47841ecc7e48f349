"""A storage backend for HiCache, for what the linker cannot serve: 0.5.x, and pipeline stages.

HiCache moves pages between the GPU and its own host pools, and calls this from threads of its own.
It also intersects the ranks' hits. So each pool has a namespace to itself, and so has each rank
unless it is known how they split the pool.
"""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransferResult

from ucmd import Client, KVCache, Namespace, _native, block_layout
from ucmd.engine_shims.common.options import CommonOptions
from ucmd.engine_shims.sglang.events import Events
from ucmd.engine_shims.sglang.host_pools import contents_of, packing_of, page_views
from ucmd.engine_shims.sglang.host_splits import UnknownSplit, all_shards, shard_name
from ucmd.engine_shims.sglang.identity import Identity
from ucmd.engine_shims.sglang.owners import Owners
from ucmd.engine_shims.sglang.settings import check_storage_settings, client_identity, setting
from ucmd.engine_shims.sglang.surviving import Surviving
from ucmd.ipc.faults import log
from ucmd.ipc.wire.description import UNSPLIT_LABEL

_SGLANGS_OPTIONS = {"backend_name", "module_path", "class_name", "interface_v1"}
# In KV events, CPU_PINNED is HiCache's own host pool.
_MEDIUMS = {_native.IN_DRAM: "DISK", _native.ON_SSD: "DISK"}
_MOST_HOLDS = 1024  # Of lookups whose pages HiCache has not loaded, and perhaps never will.


class _Pool:
    """One host pool. Windows and states are needed only at a prefix's end, so each stands alone."""

    def __init__(self, client: Client, config: Any, name: str, host: Any) -> None:
        self._client, self._config, self._name, self._host = client, config, name, host
        is_split = name == "mamba" or type(host).__name__.startswith("MHA")
        self._is_replicated = config.is_mla_model and not is_split
        self._shard = shard_name(
            config, config.pp_rank, None if self._is_replicated else config.tp_rank
        )
        self._is_chained = not any(word in name for word in ("swa", "state", "mamba"))
        self.tensors = page_views(host)
        self._bound: tuple[Namespace, KVCache] | None = None
        self._holds: dict[bytes, int | None] = {}  # By the last key of each hit.

    def open(self, engine: Namespace) -> KVCache:
        if (bound := self._bound) is None or bound[0] is not engine:
            kv = self._client.open(self._namespace_in(engine), self.tensors, self._shard)
            bound = self._bound = engine, kv
        return bound[1]

    def _namespace_in(self, engine: Namespace) -> Namespace:
        own = block_layout(self.tensors)
        shards, contents, labels = {self._shard: [own]}, packing_of(self._host), {}
        try:
            split = all_shards(self._config, self._name, self._host, own, self._is_replicated)
        except UnknownSplit as reason:
            labels = {"shard": self._shard, UNSPLIT_LABEL: str(reason)}
        else:
            if "@private:" not in engine.model:  # Each rank has a secret of its own.
                shards, contents = split, contents_of(self._host)
        facts = {"HiCache pool": f"{self._name}, {contents}"}
        return replace(
            engine,
            shards=shards,
            windows=(None if self._is_chained else 1,),
            facts={**engine.facts, **engine.layout_facts, **facts},
            layout_facts={},
            labels={**facts, **labels, **engine.labels},
        )

    @property
    def namespace(self) -> Namespace | None:
        """The one that it last used."""
        return self._bound[1].namespace if self._bound else None

    def find(self, engine: Namespace, head: list[bytes], keys: list[bytes]) -> set[int]:
        """The positions among `keys` that can be loaded."""
        kv, start = self.open(engine), len(head)
        kv.fetch(head + keys, start=start)
        match = kv.match(head + keys, start)
        if match.hold:
            last = keys[match.longest - start - 1]
            kv.release(self._holds.pop(last, None))
            self._holds[last] = match.hold
            if len(self._holds) > _MOST_HOLDS:
                self._holds.pop(next(iter(self._holds.copy())), None)
        return {length - start - 1 for length in match.lengths}

    def load(self, engine: Namespace, keys: list[bytes], slots: torch.Tensor) -> list[bool]:
        kv, ids = self.open(engine), self._block_ids(slots)
        if self._is_chained:
            loaded = _leading(kv.load(keys, ids).wait(), len(keys))
        else:
            with contextlib.ExitStack() as ending:  # HiCache reuses the slots after a failure.
                loads = []
                for key, block in zip(keys, ids, strict=True):
                    loads.append(kv.load([key], [block]))
                    ending.callback(loads[-1].wait)
            loaded = [each.wait() == 1 for each in loads]
        for key in keys[-1:]:
            kv.release(self._holds.pop(key, None))
        return loaded

    def store(
        self,
        engine: Namespace,
        head: list[bytes],
        keys: list[bytes],
        slots: Any,
        task: str,
        salt: str | None,
    ) -> int:
        ids, parent = self._block_ids(slots)[: len(keys)], head[-1] if head else None
        return self.open(engine).store(keys, ids, parent, task, salt=salt).wait()

    def _block_ids(self, slots: torch.Tensor) -> list[int]:
        size = self._host.page_size
        pages = slots.reshape(-1, size)
        if not torch.equal(pages, pages[:, :1] // size * size + torch.arange(size)):
            raise ValueError(f"HiCache's slots are not whole pages of {size}")
        return list((pages[:, 0] // size).tolist())


class UcmdStorage(HiCacheStorage):
    """One for each scheduler. No call raises once its pools are registered."""

    def __init__(self, config: Any, _: Mapping[str, Any] | None = None) -> None:
        extra = config.extra_config
        self._options = CommonOptions.read({n: extra[n] for n in extra.keys() - _SGLANGS_OPTIONS})
        check_storage_settings()
        extra["interface_v1"] = 1  # HiCache reads it next. Without it, each page is copied again.
        self._config = config
        self._client = Client(identity=client_identity())
        self._pools: dict[str, _Pool] = {}
        self._surviving = Surviving()
        self._events = Events(_MEDIUMS, self._namespace_of_pages)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        anchor = getattr(mem_pool_host, "anchor_entry", None)
        host = anchor.host_pool if anchor else mem_pool_host
        device, uses_fp8 = torch.device(setting("device")), "float8" in packing_of(host)
        secret, fixed_weights = secrets.token_hex(16), self._options.fixed_weights
        self._identity = Identity(secret, fixed_weights, device, uses_fp8, may_share_again=False)
        placeholder = {"none": [block_layout([torch.zeros(1, 1)])]}  # Each pool has its own layout.
        packing = {"KV": str(setting("kv_cache_dtype"))}
        self._unshared = self._identity.set_layout(host.page_size, placeholder, [None], packing)
        self._identity.wait_briefly()
        self._owners = Owners(host.page_size)
        self.register_mem_host_pool_v2(host, "kv")

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name = str(host_pool_name)
        pool = _Pool(self._client, self._config, name, host_pool)
        if pool.tensors:
            pool.open(self._unshared)  # A bad layout fails now.
            self._pools[name] = pool

    def batch_exists(self, keys: Sequence[str], extra_info: Any = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(
        self, keys: Sequence[str], pool_transfers: Any = None, extra_info: Any = None
    ) -> Any:
        with self._surviving:
            if engine := self._identity.namespace():
                self._pin(engine)
                lengths = self._usable(engine, _head(extra_info), keys, pool_transfers or ())
                longest = max(lengths, default=0)
                names = ["kv", *(transfer.name for transfer in pool_transfers or ())]
                result = PoolTransferResult(
                    longest, dict.fromkeys(names if longest else (), longest)
                )
                result.restorable_prefix_pages = lengths  # Ranks may differ in their windows.
                return result
        return PoolTransferResult.empty()

    def batch_get_v1(self, keys: Sequence[str], slots: Any, extra_info: Any = None) -> list[bool]:
        return self._copy("kv", keys, slots, None)

    def batch_set_v1(self, keys: Sequence[str], slots: Any, extra_info: Any = None) -> list[bool]:
        return self._copy("kv", keys, slots, _head(extra_info))

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> Any:
        return {t.name: self._copy(str(t.name), t.keys, t.host_indices, None) for t in transfers}

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: Any = None) -> Any:
        head = _head(extra_info)
        return {t.name: self._copy(str(t.name), t.keys, t.host_indices, head) for t in transfers}

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def clear(self) -> None:
        """The daemon's blocks are other engines' too, so this one only stops using them."""
        log.warning("ucmd no longer shares with this server; `ucmctl purge` removes blocks")
        self._identity.disown_weights()

    def close(self) -> None:
        self._events.close()
        self._client.close()

    def ucmd_flushed(self) -> None:
        """The plug-in calls it."""
        self._identity.cache_was_flushed()

    def get(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("HiCache makes these calls only without interface_v1")

    set = batch_get = batch_set = get

    def _namespace_of_pages(self) -> Namespace | None:
        return self._pools["kv"].namespace if "kv" in self._pools else None

    def _pin(self, engine: Namespace) -> None:
        for pin in self._owners.take_pins():
            for pool in self._pools.values():
                pool.open(engine).pin(_keys(pin.hashes), pin.seconds, salt=pin.salt)

    def _usable(
        self, engine: Namespace, head: list[bytes], hashes: Sequence[str], transfers: Sequence[Any]
    ) -> list[int]:
        """The lengths for which every pool has the pages that it needs."""
        keys, lengths = _keys(hashes), list(range(1, len(hashes) + 1))
        needs = {"kv": len(keys)} if "kv" in self._pools or not transfers else {}
        for transfer in transfers:
            is_tail = transfer.hit_policy == "trailing_pages"
            needs[str(transfer.name)] = max(len(transfer.keys or ()), 1) if is_tail else len(keys)
        for name, needed in needs.items():
            if not lengths or name not in self._pools:
                return []
            found, runs = self._pools[name].find(engine, head, keys[: lengths[-1]]), [0]
            for position in range(lengths[-1]):
                runs.append(runs[-1] + 1 if position in found else 0)
            lengths = [length for length in lengths if runs[length] >= min(needed, length)]
        return lengths

    def _copy(
        self, name: str, hashes: Sequence[str] | None, slots: Any, head: list[bytes] | None
    ) -> list[bool]:
        """It stores if there is a `head`, and otherwise loads."""
        keys = _keys(hashes or ())
        if name == "kv" and name not in self._pools:
            return [True] * len(keys)
        with self._surviving:
            if keys and (engine := self._identity.namespace()):
                pool = self._pools[name]
                if head is None:
                    return pool.load(engine, keys, slots)
                self._pin(engine)
                count, salt = self._owners.storable(hashes or ())
                stored = pool.store(engine, head, keys[:count], slots, self._options.task, salt)
                return _leading(stored, len(keys))
        return [False] * len(keys)


def _keys(hashes: Sequence[str]) -> list[bytes]:
    return list(map(bytes.fromhex, hashes))


def _head(extra_info: Any) -> list[bytes]:
    return _keys((extra_info and extra_info.prefix_keys) or ())


def _leading(count: int, total: int) -> list[bool]:
    return [position < count for position in range(total)]
