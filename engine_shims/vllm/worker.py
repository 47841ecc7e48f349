"""A worker's side: binds its tensors as a shard, and carries out the scheduler's orders."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.kv_cache_interface import group_kernel_blocks

from ucmd import KVCache, Namespace, Transfer
from ucmd.engine_shims.common.fingerprint import FingerprintError, require_unchanged
from ucmd.engine_shims.vllm.groups import Group, Kind, declare_groups
from ucmd.engine_shims.vllm.hosts import HostPart, LookupService, host_of
from ucmd.engine_shims.vllm.identity import started_at
from ucmd.engine_shims.vllm.layer_wise import LayerWiseLoads
from ucmd.engine_shims.vllm.messages import Binding, Blend, Load, Report, Save, Shard, Step
from ucmd.engine_shims.vllm.ranks import Ranks, place_in_stage, shard_name
from ucmd.engine_shims.vllm.releases import cache_groups
from ucmd.engine_shims.vllm.save_queue import SaveQueue
from ucmd.engine_shims.vllm.settings import connect, read_options, refuse
from ucmd.engine_shims.vllm.splits import Splits
from ucmd.engine_shims.vllm.watch import WeightWatch

if TYPE_CHECKING:
    from ucmd.engine_shims.vllm.blend.worker import BlendWorker

_IDLE_WAIT_SECONDS = 0.003  # A request that arrives meanwhile waits this much longer.


class _Loading(NamedTuple):
    order: Load
    transfer: Transfer | None  # None if the weights had changed before it could start.
    namespace: Namespace | None


class WorkerSide:
    """While the weights are being checked, it starts no save and reports no load."""

    def __init__(self, config: Any, cache: Any) -> None:
        self._config = config
        self._pool_blocks = cache.num_blocks
        self._replicas: int = cache.kv_tp_replicas
        sources = cache_groups(config, cache)
        self._specs = {name: spec for source in sources for name, spec in source.specs.items()}
        _, self._groups = declare_groups(sources)
        self._client = connect(config, "worker", config.parallel_config.rank)
        self._shards: list[Shard] = []
        self._namespace: Namespace | None = None
        self._kv: KVCache | None = None
        self._lookups: LookupService | None = None
        self._step: Step | None = None  # Until its saves are queued.
        self._begun_step = self._queued_step = 0
        self._reports = False
        self._loading: dict[str, _Loading] = {}
        self._loaded: list[str] = []  # For the next report.
        self._blends: BlendWorker | None = None
        self._layer_wise = LayerWiseLoads() if read_options(config).layer_wise else None
        self._aborted: set[str] = set()  # Their loads have yet to stop.
        self.counts: Counter[str] = Counter()

    def register(self, caches: Mapping[str, Any]) -> None:
        self._tensors = [
            [group_kernel_blocks(caches[layer], self._pool_blocks) for layer in group.layers]
            for group in self._groups
        ]
        if not any(self._tensors):
            refuse("a pipeline stage with no KV cache", "lower --pipeline-parallel-size")
        self.open()

    def set_up(self) -> list[Shard]:
        """For when vLLM has warmed up: its memory is taken, and its weights are final.

        Every worker calls it at the same time, and gets the shards of all.
        """
        if self._shards:
            return self._shards
        config, ranks = self._config, Ranks(self._config)
        name, host = shard_name(config, self._replicas), host_of(config)
        self._watch = WeightWatch(config, ranks, self._specs, self._cancel_transfers)
        if read_options(config).blend:
            # It needs parts of vLLM that other engines should not depend on.
            from ucmd.engine_shims.vllm.blend.worker import BlendWorker

            models, is_current = self._watch.models, self._is_current
            self._blends = BlendWorker(
                config, self._specs, models, self._client, name, is_current, self.counts
            )
        place = place_in_stage(config, self._replicas)
        splits = Splits(config, self._watch.models, self._specs, self._formats(), place)
        layouts = [
            splits.layout(group.layers, tensors) if tensors else None
            for group, tensors in zip(self._groups, self._tensors, strict=True)
        ]
        obstacles = self._watch.unwatched, self._blends.obstacle if self._blends else ""
        self.shard = Shard(
            name, ranks.rank, layouts, self._packing(), host, *obstacles, splits.obstacle
        )
        self._shards = ranks.gather(self.shard)
        self._part = part = HostPart(host, self._shards)
        self._saves_its_shard = next(s for s in part.shards if s.name == name).rank == ranks.rank
        self._is_first_on_host = part.shards[0].rank == ranks.rank
        self._saves = SaveQueue(part.select([group.window for group in self._groups]), self.counts)
        # The namespace comes with the first step, and no request should pay for a GPU's set-up.
        for tensors in filter(None, self._tensors):
            self._client.register("set-up", tensors)
        return self._shards

    def open(self) -> None:
        if self._namespace:
            namespace, tensors = self._part.namespace(self._namespace), self._tensors
            layers = self._layer_wise.numbers(self._groups[0].layers) if self._layer_wise else None
            self._kv = self._client.open(
                namespace, self._part.select(tensors), self.shard.name, layers=layers
            )

    def drain(self) -> None:
        """On return, no transfer uses the tensors."""
        if not self._shards:
            return
        self._watch.wait_for_check()
        self._start_saves()
        self._saves.wait()
        self._saves.reap()
        self._saves.cancel()  # Any that another rank's check still holds back.
        for loading in self._loading.values():
            if loading.transfer:
                loading.transfer.wait()
        if self._blends:
            self._blends.cancel_all()
        if self._layer_wise:
            self._layer_wise.drain()

    def close(self) -> None:
        self._client.close()

    def before_forward(self, step: Step) -> None:
        self._step, self._reports, self._begun_step = step, step.report, step.number
        if step.binding:
            self._bind(step.binding)
        if step.last_saves:
            self._queue(step.number, step.last_saves)
        if self._saves:
            self._saves.give_up(step.reused)
        # They overlap with the check of the weights, and with the pass, which has other blocks.
        for load in step.loads:
            self._start_load(load)
        self._watch.begin_step(step.number, step.check)
        self._start_saves()
        if self._lookups:
            self._lookups.follow(step)

    def follows_layers(self, step: Step) -> bool:
        return bool(step.layer_wise_loads or (self._layer_wise and self._layer_wise.is_learning()))

    def start_layer_wise_loads(self) -> None:
        if self._layer_wise and self._step and self._step.layer_wise_loads:
            kv = None if self._watch.has_changed() else self._kv
            self._layer_wise.start(kv, self._step.layer_wise_loads)

    def wait_for_layer(self, layer: str) -> None:
        if self._layer_wise:
            self._layer_wise.wait_for(layer)

    def end_layer_wise_loads(self) -> set[int]:
        """Returns the blocks that the pass should not have used."""
        if self._layer_wise is None:
            return set()
        loaded, failed, renumbered = self._layer_wise.end_pass()
        if loaded:
            self._watch.wait_for_check()
            if self._watch.has_changed():
                loaded, failed = [], loaded + failed
        if renumbered:
            self.open()
        self.counts += Counter(
            layer_wise_loads=len(loaded),
            loaded_bytes=sum(map(self._bytes_of, loaded)),
            failed_loads=len(failed),
        )
        return {block for load in failed for block in load.block_ids[0] if block is not None}

    def after_forward(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._queued_step = step.number
        if step.saves:
            self._queue(step.number, step.saves)
        if step.commit:
            self._watch.wait_for_check()
            self._start_saves(step.commit)
            self._saves.wait(step.commit)
        if self._saves:
            self._saves.give_up(step.wanted)
            self._start_saves()
        if self._blends and self._namespace:
            self._blends.advance(step.blends, self._namespace)
        if step.idle:
            self._await_load()

    def poll(self, finished_requests: Collection[str]) -> set[str]:
        """Returns the loads that have ended, each just once. The next report says how."""
        is_checking = self._watch.is_checking()
        if self._saves:
            self._start_saves()
            self._saves.reap()
        ended: set[str] = set()
        if self._blends:
            ended, failed = self._blends.take_ended(finished_requests)
            self._loaded += ended - failed
        if not self._loading:
            return ended
        has_changed = self._watch.has_changed()
        self._aborted |= self._loading.keys() & finished_requests
        for request_id, (order, transfer, namespace) in list(self._loading.items()):
            is_void = has_changed or namespace is not self._namespace
            if transfer and (is_void or request_id in self._aborted):
                transfer.cancel()
            if (transfer and not transfer.done()) or (is_checking and not is_void):
                continue
            del self._loading[request_id]
            ended.add(request_id)
            if transfer and transfer.wait() == len(order.keys) and not is_void:
                self._loaded.append(request_id)
                self.counts["loaded_bytes"] += self._bytes_of(order)
            elif request_id not in self._aborted:
                self.counts["failed_loads"] += 1
            self._aborted.discard(request_id)
        return ended

    def report(self) -> Report | None:
        answers = self._lookups.answers() if self._lookups else []
        if not (self._reports or self._loaded or answers or self._watch.has_changed()):
            return None
        saved = self._saves.oldest_step(self._queued_step + 1) - 1
        # vLLM may poll during a pass, but not during one with a synchronous load.
        status = self._watch.status(self._begun_step, saved)
        loaded, self._loaded = self._loaded, []
        return Report({self.shard.rank: status}, loaded, answers)

    def _bind(self, binding: Binding) -> None:
        self._saves.cancel()
        self._namespace, self._watch.known_changes = binding.namespace, binding.changes
        self.open()
        if self._kv and self._is_first_on_host and self.shard.host != binding.scheduler_host:
            self._lookups = LookupService(self._kv, self._part)

    def _start_load(self, load: Load) -> None:
        assert self._kv is not None
        transfer = None
        if not self._watch.has_changed():
            ids, floors = self._part.select(load.block_ids), self._part.floors(load.floors)
            transfer = self._kv.load(load.keys, ids, floors=floors, handoff=load.handoff)
        self._loading[load.request_id] = _Loading(load, transfer, self._namespace)

    def _await_load(self) -> None:
        """vLLM would sleep and poll, which takes a core from the copy and hears of its end late."""
        transfers = [each.transfer for each in self._loading.values()]
        if len(transfers) == 1 and (transfer := transfers[0]):  # Or it could hold a faster one up.
            with contextlib.suppress(TimeoutError):
                transfer.wait(_IDLE_WAIT_SECONDS)

    def _bytes_of(self, load: Load) -> int:
        wanted = (ids[load.floors.get(group, 0) :] for group, ids in enumerate(load.block_ids))
        return sum(
            layout.nbytes * (len(ids) - ids.count(None))
            for layout, ids in zip(self.shard.layouts, wanted, strict=True)
            if layout
        )

    def _queue(self, step: int, saves: list[Save]) -> None:
        for save in saves if self._saves_its_shard else ():
            if not self._part.has_all_groups:
                save = save._replace(block_ids=self._part.select(save.block_ids))
            if save.adapter is None or self._is_unchanged(save.adapter):
                self._saves.add(step, save)

    def _start_saves(self, first: Collection[str] = ()) -> None:
        if not self._saves:
            return
        is_checking = self._watch.is_checking()  # First, since its result may be a change.
        if self._watch.has_changed():
            self._saves.cancel()
        elif self._kv and not is_checking:
            self._saves.start(self._kv, first)

    def _cancel_transfers(self) -> None:
        self._saves.cancel()
        for loading in self._loading.values():
            if loading.transfer:
                loading.transfer.cancel()

    def _is_unchanged(self, adapter: str) -> bool:
        """This worker may have read the adapter after the scheduler made the keys."""
        try:
            require_unchanged(adapter, started_at(self._config))
        except FingerprintError:
            return False
        return True

    def _is_current(self, order: Blend, namespace: Namespace) -> bool:
        """Whether the weights are still those that a blend began with."""
        self._watch.wait_for_check()
        if (adapter := order.passages.adapter) and not self._is_unchanged(adapter[1]):
            return False
        return namespace is self._namespace and not self._watch.has_changed()

    def _formats(self) -> dict[str, str]:
        modules = self._config.compilation_config.static_forward_context
        return {
            layer: ", ".join([modules[layer].get_attn_backend().get_name(), *self._orders([group])])
            for group in self._groups
            for layer in group.layers
        }

    def _orders(self, groups: list[Group]) -> Iterator[str]:
        if (parallel := self._config.parallel_config).decode_context_parallel_size > 1:
            yield f"tokens interleaved by {parallel.cp_kv_cache_interleave_size}"
        if any(group.kind is Kind.RECURRENT for group in groups):
            yield f"conv state {get_conv_state_layout()}"

    def _packing(self) -> str:
        modules = self._config.compilation_config.static_forward_context
        saved = {layer for group in self._groups for layer in group.layers}
        names = {modules[layer].get_attn_backend().get_name() for layer in saved}
        names.update(self._orders(self._groups))
        layers = [[(n, self._specs[n]) for n in group.layers] for group in self._groups]
        digest = sha256(repr(layers).encode()).hexdigest()[:32]
        return f"{', '.join(sorted(names))}, layers {digest}"
