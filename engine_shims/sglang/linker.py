"""Translates the Unified Radix Cache's lookups, prefetches and offloads into the client's calls."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from ucmd import Client, KVCache, Namespace, Transfer, _native
from ucmd.engine_shims.common.options import CommonOptions
from ucmd.engine_shims.sglang.events import Events
from ucmd.engine_shims.sglang.identity import Identity
from ucmd.engine_shims.sglang.layer_wise import LayerWiseLoads
from ucmd.engine_shims.sglang.lookup import Lookup, patience
from ucmd.engine_shims.sglang.owners import Owners
from ucmd.engine_shims.sglang.pools import Pool, pools_of
from ucmd.engine_shims.sglang.ranks import Ranks, meet_ranks
from ucmd.engine_shims.sglang.requests import Requests, as_keys
from ucmd.engine_shims.sglang.settings import (
    check_linker_settings,
    client_identity,
    keep_every_window,
    setting,
    task_of,
)
from ucmd.engine_shims.sglang.surviving import Surviving

Ids = list[list[int | None]]
Copy = Callable[[list[bytes], Ids], bool]

_MEDIUMS = {_native.IN_DRAM: "CPU_PINNED", _native.ON_SSD: "DISK"}
_MOST_LOADS = 64  # Each has a thread, so that none is queued behind one from a slow tier.


class UcmdLinker(UnifiedCacheLinker):
    """One for each scheduler. By default a prefix is loaded while its request waits in the queue.

    The scheduler must not wait for its GPU, so other threads do: each reads its transfer's slots
    once they exist, and copies once the forward pass that uses them has ended.
    """

    load_mode = "prefetch"
    supported_load_modes = ("prefetch", "layer_wise")
    prefetch_async_lookup = True

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Collection[Any],
        extra_config: Mapping[str, Any],
        forward_stream: Any = None,
    ) -> None:
        options = CommonOptions.read(extra_config)
        check_linker_settings(params.page_size)
        self.pools = pools_of(params, components)
        sources = {pool.source for pool in self.pools.values()}
        if "swa" in sources:
            keep_every_window()
        self.forward_stream = forward_stream
        layers = [pool.layers or () for pool in self.pools.values()]
        self.layer_done_counter = LayerWiseLoads(max(map(max, layers)) + 1 if all(layers) else 0)
        # SGLang does not wait for a publication before it gives its KV memory up.
        self.publishes_inserted_kv = len(sources) > 1 and not setting("enable_memory_saver")
        self._ranks = ranks = meet_ranks(params, self.pools)
        self._shards = ranks.own
        self._task = options.task
        self._offloaded_task: dict[str, str | None] = {}  # By the last page of the latest offload.
        self._identity, unshared = _identify(params, self.pools, ranks, options.fixed_weights)
        self._client = Client(identity=client_identity())
        self._owners = Owners(params.page_size)
        self._bind(unshared)  # A bad layout fails now, and a GPU is set up now.
        device = next(iter(self.pools.values())).tensors[0].device
        self._device = torch.get_device_module(device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        # A new thread's device is the first, on which every rank would then make a context.
        set_up = self._device.set_device, (device,)
        self._loader = ThreadPoolExecutor(_MOST_LOADS, "ucmd-load", *set_up)
        self._storer = ThreadPoolExecutor(1, "ucmd-store", *set_up)
        self._lookups: WeakSet[Lookup] = WeakSet()
        self._unfinished: set[Future[bool]] = set()
        self._offloads: deque[Future[bool]] = deque()
        self._requests = Requests(params.page_size, params.is_eagle, options.task, ranks.secret)
        self._hold: int | None = None  # Of the latest lookup, until a load takes it over.
        self._offloading: tuple[Any, Sequence[Any]] = None, ()  # The tree, and its nodes.
        self._surviving = Surviving()
        self._events = Events(_MEDIUMS, lambda: self._caches[0].namespace)

    def submit_lookup(
        self, rid: str, transfers: Sequence[Any], peer_hint: str | None = None
    ) -> Lookup:
        hashes = _hashes(transfers)
        tokens = len(hashes) * self._caches[0].namespace.block_tokens
        seconds = patience(self.prefetch_policy, tokens)
        lookup = Lookup(self._fetch(rid, hashes), lambda: self.lookup(rid, transfers), seconds)
        self._lookups.add(lookup)
        return lookup

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        if not (caches := self._current_caches()):
            return []
        if self.load_mode == "layer_wise":  # It cannot wait, but SGLang asks again while it queues.
            self._fetch(rid, _hashes(transfers))()
        match = self._requests.match(caches[0], rid, _hashes(transfers))
        caches[0].release(self._hold)
        self._hold = match.hold
        return list(match.lengths)

    def prefetch(self, transfers: Sequence[Any]) -> Future[bool] | None:
        if not (caches := self._current_caches()):
            return None
        hold, self._hold = self._hold, None

        def load(keys: list[bytes], ids: Ids) -> bool:
            began = time.perf_counter()
            with contextlib.ExitStack() as ending:  # SGLang reuses the slots after a failure.
                loads = []
                for kv in caches:
                    loads.append(kv.load(keys, ids))
                    ending.callback(loads[-1].wait)
            if any(each.wait() < len(keys) for each in loads):
                return False
            self.total_prefetch_reqs += 1
            self.total_prefetch_tokens += len(keys) * caches[0].namespace.block_tokens
            self.total_prefetch_busy_us += int((time.perf_counter() - began) * 1e6)
            return True

        future = self._submit(self._loader, load, transfers)
        future.add_done_callback(lambda _: caches[0].release(hold))
        return future

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Always queues: ranks must agree on that, and one may still be hashing its weights."""
        task = task_of(session_id, self._task)
        self._offloaded_task = dict.fromkeys(_hashes(transfers)[-1:], task)
        with self._surviving:
            transfers = self._with_lost_head(transfers)
        self._offloads.append(self._store(transfers, task))
        return True

    def publish_inserted_kv(self, transfers: Sequence[Any]) -> Future[bool] | None:
        """Where two prompts part, SGLang adds a window to a node that it will not offload again."""
        if len(transfers) < 2 or not (hashes := _hashes(transfers)):
            return None
        return self._store(transfers, self._offloaded_task.get(hashes[-1], self._task))

    def num_completed_offloads(self) -> int:
        return sum(1 for _ in itertools.takewhile(Future.done, self._offloads))

    def pop_completed_offload(self) -> bool:
        return self._offloads.popleft().result()

    def reset(self) -> None:
        self._quiesce()
        self._identity.cache_was_flushed()

    def close(self) -> None:
        self._quiesce()
        self._loader.shutdown()
        self._storer.shutdown()
        self._events.close()
        self._client.close()

    # The plug-in makes these calls, which must not raise.

    @contextlib.contextmanager
    def ucmd_receiving(self, req: Any) -> Iterator[None]:
        """Encloses SGLang's own match of a request that joins its queue, and any lookup."""
        self._requests.arrive(req)
        yield
        with self._surviving:
            if caches := self._current_caches():
                if self.load_mode == "prefetch":
                    self._requests.announce(caches[0], req.rid)
                for pin in self._owners.take_pins():
                    caches[0].pin(as_keys(pin.hashes), pin.seconds, salt=pin.salt)

    @contextlib.contextmanager
    def ucmd_offloading(self, tree: Any, nodes: Sequence[Any]) -> Iterator[None]:
        """Encloses the offloads of these nodes."""
        self._offloading = tree, nodes
        try:
            yield
        finally:
            self._offloading = None, ()

    def ucmd_finish(self, rid: str) -> None:
        with self._surviving:
            # Only now is it known to need no lookup. A second rank could come after its end.
            announces = self.load_mode == "layer_wise" and self._ranks.is_first
            if announces and (caches := self._current_caches()):
                self._requests.announce(caches[0], rid)
            self._requests.finish(rid)

    # The calls of the `layer_wise` mode. SGLang makes the second for every batch, in any mode.

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        """With False, which every rank must return alike, the prefix is recomputed."""
        loads: list[Transfer] = []
        counter, keys, is_safe = self.layer_done_counter, as_keys(_hashes(transfers)), False
        with self._surviving:
            ready, caches = self.record_transfer_ready(), self._current_caches()
            ready.wait(self._stream) if self._stream else ready.synchronize()
            ids, layer_wise = self._block_ids(transfers, len(keys)), counter.num_layers > 0
            for kv in caches:
                loads.append(kv.load(keys, ids, layer_wise=layer_wise, stream=self._stream))
            seconds = patience("timeout", len(keys) * self._caches[0].namespace.block_tokens)
            is_safe = bool(caches) and counter.cannot_fail(loads, len(keys), seconds)
        self._caches[0].release(self._hold)
        if self._ranks.all_agree(is_safe):
            counter.accept(rid, loads, len(keys))
            return True
        for each in loads:  # SGLang frees the slots.
            each.cancel()
            each.wait()
        return False

    def start_layer_wise_loading(self) -> int:
        return self.layer_done_counter.start_batch()

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return self.layer_done_counter.finish(counter_index)

    def cancel_queued_load(self, rid: str) -> bool:
        return self.layer_done_counter.cancel(rid)

    def _fetch(self, rid: str, hashes: Sequence[str]) -> Callable[[], bool]:
        """Returns a poll of the shared stores, which says whether they have answered."""
        head = self._requests.will_match(rid, hashes[0]) if hashes else ()
        keys, start = as_keys([*head, *hashes]), len(head)

        def has_arrived() -> bool:
            with self._surviving:
                caches = self._current_caches()[:1]
                return all(kv.fetch(keys, wait=False, start=start) for kv in caches)
            return True

        return has_arrived

    def _bind(self, namespace: Namespace) -> None:
        self._caches = [
            self._client.open(namespace, shard.tensors, shard.name, layers=shard.layers)
            for shard in self._shards
        ]

    def _current_caches(self) -> list[KVCache]:
        """One for each of this rank's shards, or none while there is no namespace."""
        namespace = self._identity.namespace()
        if namespace is None:
            return []
        if namespace is not self._caches[0].namespace:
            self._bind(namespace)
        return self._caches

    def _with_lost_head(self, transfers: Sequence[Any]) -> Sequence[Any]:
        """SGLang offers a node once, and the cache takes no page whose prefix it has lost.

        The lock on the node that is being offloaded keeps its ancestors' pages in place too.
        """
        prompts, hashes = self._requests.prompts, _hashes(transfers)
        head = prompts.lost_before(hashes[0]) if hashes else []
        prompts.lost.difference_update(head, hashes)
        tree, nodes = self._offloading
        for node in nodes if head else ():
            if tree.tree_core.get_hash_values(node)[-1:] == hashes[-1:]:
                keys = [*head, *hashes]
                slots = tree.path_device_indices(node)[-len(keys) * tree.page_size :]
                return [
                    replace(each, keys=keys, device_indices=slots) if each.name == "kv" else each
                    for each in transfers
                ]
        return transfers

    def _store(self, transfers: Sequence[Any], task: str | None) -> Future[bool]:
        hashes, caches = _hashes(transfers), self._current_caches()
        prompts = self._requests.prompts
        before = prompts.parent(hashes[0]) if hashes else None
        parent = bytes.fromhex(before) if before else None
        count, salt = 0, None
        with self._surviving:
            count, salt = self._owners.storable(hashes[: prompts.admitted(hashes) if caches else 0])
        decoded = prompts.decoded(hashes[:count])

        def store(keys: list[bytes], ids: Ids) -> bool:
            """SGLang offers a node again, with a later request, unless all of it is stored."""
            head = [group[:count] for group in ids]
            stored = count > 0 and all(
                kv.store(keys[:count], head, parent, task, decoded=decoded, salt=salt).wait()
                == count
                for kv, shard in zip(caches, self._shards, strict=True)
                if shard.writes
            )
            return stored and count == len(keys)

        return self._submit(self._storer, store, transfers)

    def _submit(self, thread: Executor, copy: Copy, transfers: Sequence[Any]) -> Future[bool]:
        """A future that has begun to run cannot be cancelled, so none is done while it copies."""
        future = thread.submit(self._run, copy, transfers, self.record_transfer_ready())
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def _run(self, copy: Copy, transfers: Sequence[Any], ready: Any) -> bool:
        with self._surviving:
            ready.synchronize()
            with self._device.stream(self._stream):
                keys = as_keys(_hashes(transfers))
                return copy(keys, self._block_ids(transfers, len(keys)))
        return False

    def _block_ids(self, transfers: Sequence[Any], pages: int) -> Ids:
        """A window or a state has slots only for the last pages, if for any."""
        slots = {transfer.name: transfer.device_indices for transfer in transfers}
        tails = [
            pool.block_ids(slots[pool.source]) if pool.source in slots else []
            for pool in self.pools.values()
        ]
        return [[*[None] * (pages - len(tail)), *tail] for tail in tails]

    def _quiesce(self) -> None:
        for lookup in self._lookups:
            lookup.cancel()
        wait([future for future in self._unfinished.copy() if not future.cancel()])
        self._offloads.clear()
        self.layer_done_counter.reset()
        self._caches[0].release(self._hold)


_identities: "WeakKeyDictionary[Any, tuple[Identity, Namespace]]" = WeakKeyDictionary()


def _identify(
    params: Any, pools: Mapping[str, Pool], ranks: Ranks, fixed_weights: bool
) -> tuple[Identity, Namespace]:
    """An identity outlives a linker that is detached, so that it goes on hearing of updates."""
    engine = params.token_to_kv_pool_allocator
    if known := _identities.get(engine):
        known[0].cache_was_flushed()  # For all that is known: a detached linker is told nothing.
        return known
    device = next(iter(pools.values())).tensors[0].device
    packing = {name: pool.packing for name, pool in pools.items()}
    identity = Identity(ranks.secret, fixed_weights, device, "float8" in str(packing))
    windows = [pool.window for pool in pools.values()]
    unshared = identity.set_layout(params.page_size, ranks.layouts, windows, packing, ranks.unsplit)
    identity.wait_briefly()
    _identities[engine] = identity, unshared
    return identity, unshared


def _hashes(transfers: Sequence[Any]) -> list[str]:
    """The hashes of all the pages. Those of the other pools are a tail of them."""
    return next((transfer.keys for transfer in transfers if transfer.name == "kv"), [])
