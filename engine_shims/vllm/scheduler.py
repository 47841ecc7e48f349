"""The scheduler's side: looks prefixes up, and tells the workers what to load and to save."""

import math
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ucmd import KVCache
from ucmd.engine_shims.common.options import RequestOptions
from ucmd.engine_shims.vllm import releases
from ucmd.engine_shims.vllm.adapters import Adapters
from ucmd.engine_shims.vllm.arrival import Arrival
from ucmd.engine_shims.vllm.blend.requests import BlendRequests
from ucmd.engine_shims.vllm.events import Events
from ucmd.engine_shims.vllm.groups import block_ids, declare_groups
from ucmd.engine_shims.vllm.guard import ReuseGuard
from ucmd.engine_shims.vllm.handoff import HandOffs
from ucmd.engine_shims.vllm.hosts import HostPart, host_of
from ucmd.engine_shims.vllm.identity import Identity
from ucmd.engine_shims.vllm.keys import KeyMaker, Keys
from ucmd.engine_shims.vllm.layer_wise import LayerWiseBudget, check_layer_wise
from ucmd.engine_shims.vllm.lookup import Hosts, Lookup, Wanted
from ucmd.engine_shims.vllm.messages import (
    Asker,
    Binding,
    Blend,
    Handshake,
    Load,
    Passages,
    Report,
    Status,
    Step,
)
from ucmd.engine_shims.vllm.naming import Naming
from ucmd.engine_shims.vllm.resets import watch_resets
from ucmd.engine_shims.vllm.save_plan import SavePlan
from ucmd.engine_shims.vllm.saver import Pool, Saver
from ucmd.engine_shims.vllm.settings import connect, log, options_of, read_options, task_of

_MOST_SHORT_LOADS = 2  # A tier that fails a hit's tail leaves its head worth one more load.


@dataclass(slots=True)
class _Tracked:
    request: Any
    task: str
    options: RequestOptions
    salt: str | None  # As it came. Blending gives the request another.
    keys: Keys | None = None  # None while the request is not cached.
    passages: Passages | None = None  # If it is blended. It then has no keys.
    lookup: Lookup | None = None
    start: int = 0  # Of what it was last offered.
    load_end: int = 0  # Of its latest load.
    layer_wise: bool = False  # How that would be loaded.
    short_loads: int = 0  # Since it last ran.


class SchedulerSide:
    """Positions count ucmd's blocks."""

    def __init__(self, config: Any, cache: Any) -> None:
        self._config, self._cache = config, cache
        self._sources = releases.cache_groups(config, cache)
        self._block_tokens, self._groups = declare_groups(self._sources)
        self._hash_tokens = releases.hash_block_tokens(config, cache)
        self._loads = config.kv_transfer_config.is_kv_consumer
        self._saves = config.kv_transfer_config.is_kv_producer
        self._options = read_options(config)
        self._layer_wise = LayerWiseBudget() if self._options.layer_wise else None
        if self._layer_wise:
            check_layer_wise(cache, self._groups)
        self._held: deque[tuple[int, _Tracked]] = deque()  # Layer-wise loads, with their steps.
        adapters = Adapters(config)
        self._key_maker = KeyMaker(config, adapters, self._hash_tokens, self._block_tokens)
        self._blends = BlendRequests(config, adapters, self._block_tokens)
        identity = Identity(config, self._block_tokens, [group.window for group in self._groups])
        self._naming = Naming(identity, self._options.fixed_weights)
        self._kv: KVCache | None = None
        self._events: Events | None = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            self._events = Events(config, self._groups, self._block_tokens, lambda: self._kv)
        self._caches = False
        self._has_siblings = False
        self._client = connect(config, "scheduler")
        self._requests: dict[str, _Tracked] = {}
        self._loading: dict[str, int] = {}  # How many workers have each load's blocks so far.
        self._unplaced: dict[str, Any] = {}  # Requests that could run if vLLM had room for them.
        self._handoffs = HandOffs()
        self._step = Step(1)
        self._workers = 0
        self._statuses: dict[int, Status] = {}
        self.counts: Counter[str] = Counter()

    def bind(self, manager: Any) -> None:
        config = self._config
        # A hit that ends within a block has vLLM copy that block to a new one.
        copies = any(s.is_cached and s.block_tokens > self._hash_tokens for s in self._sources)
        step_blocks = self._most_blocks(config.scheduler_config.max_num_batched_tokens)
        writes_early = self._cache.needs_kv_cache_zeroing or copies
        self.guard = ReuseGuard(manager.block_pool, writes_early, step_blocks)
        self._pool = Pool(config, self._block_tokens, self._groups, manager, self.guard)
        self._plan = SavePlan(self.guard, 1 + config.num_speculative_tokens)
        watch_resets(manager.block_pool, self._pool_was_reset)
        if self._events:
            self._events.bind(manager)

    def shake_hands(self, handshake: Handshake) -> None:
        shards, host = handshake.shards, host_of(self._config)
        self._workers, self._has_siblings = len(shards), handshake.has_siblings
        others = {shard.host for shard in shards} - {host}
        self._hosts = Hosts(HostPart(host, shards), len(others), lambda: self._step, self.counts)
        self._naming.add_shards(shards)
        self._blends.add_shards(shards)
        self._caches = _can_cache(self._config, self._hosts.own)
        if self._caches:
            self._open()

    def add(self, request: Any) -> None:
        if not self._requests:
            self._naming.mark_idle()
            self.guard.set_idle(False)
        task, salt = task_of(request, self._options.task), request.cache_salt or None
        self._requests[request.request_id] = _Tracked(
            request, task, options_of(request), salt, passages=self._blends.admit(request)
        )
        if not self._has_siblings:  # Two connectors cannot both answer a prefill's client.
            self._handoffs.add(request)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns what to tell a decoder, if one is to go on with the request."""
        request_id, offer = request.request_id, None
        if saver := self._plan.get(request_id):
            # vLLM takes no token from a step whose load failed, so this need await no report.
            if (
                self._options.layer_wise
                and _has_ended_well(request)
                and not self._naming.cache_is_stale
            ):
                saver.begin()
            if save := saver.finish(self._step.number):
                self._step.last_saves.append(save)
        self._plan.remove(request_id)
        self._unplaced.pop(request_id, None)
        if request_id in self._loading:
            # Its load may never land, and vLLM caches a freed request's last recurrent state.
            request.num_computed_tokens = 0
        if tracked := self._requests.pop(request_id, None):
            if self._kv and tracked.lookup and tracked.keys is not None:
                limit = self._pool.reusable_blocks(request.num_prompt_tokens)
                known = tracked.lookup.request
                offer = self._handoffs.offer(request, self._kv, known, tracked.keys, limit)
                self._describe(tracked)
            self._end_lookup(tracked)
        self._handoffs.finish(request_id, self._kv)
        self.guard.set_idle(not self._requests)
        return offer

    def look_up(self, request: Any, computed_tokens: int) -> int | None:
        """Returns how many more tokens can be loaded, or None while that is not known.

        A preempted request starts again here.
        """
        if not self._caches:
            return 0
        request_id = request.request_id
        self._plan.remove(request_id)
        if self._naming.undecided:
            self._naming.ask_workers()
            return None
        tracked, kv = self._requests[request_id], self._open()
        if kv and tracked.keys is None and not tracked.passages:
            tracked.keys = self._key_maker.keys_of(request)
            self._describe(tracked)
        tracked.start, tracked.layer_wise = computed_tokens // self._block_tokens, False
        tokens: int | None = 0
        if kv and tracked.passages and not tracked.short_loads:
            tokens = max(self._blends.tokens_of(request, tracked.passages) - computed_tokens, 0)
        elif kv and tracked.keys is not None:
            tokens = self._match(tracked, kv, computed_tokens)
        if tokens is not None:
            self._unplaced[request_id] = request
        return tokens

    def loads_layer_wise(self, request: Any) -> bool:
        return self._requests[request.request_id].layer_wise

    def allocated(self, request: Any, tables: Sequence[list[Any]], tokens: int) -> None:
        """With no tokens the request runs, or another connector loads for it."""
        request_id = request.request_id
        tracked = self._requests[request_id]
        self._unplaced.pop(request_id, None)
        if not tokens:
            self._release(tracked)
            tracked.short_loads = 0
            return
        if not tracked.layer_wise:
            self._loading[request_id] = 0
        # vLLM may take less than it was offered. The load then fails unless that is usable too.
        start, end = tracked.start, tracked.start + math.ceil(tokens / self._block_tokens)
        if tracked.passages:
            own = [block.block_id for block in tables[0][start:end]]
            saving = tracked.task, tracked.salt, tracked.options.store
            self._step.blends.append(Blend(request_id, tracked.passages, start, own, *saving))
            return
        assert tracked.keys is not None
        assert tracked.lookup is not None
        ids = block_ids([group.blocks(tables, start, end) for group in self._groups])
        needed = self._pool.floors(request, end)
        floors = {group: max(floor - start, 0) for group, floor in needed.items()}
        keys, handoff = tracked.keys.between(start, end), tracked.lookup.asker.handoff
        load = Load(request_id, keys, ids, floors, handoff)
        if self._layer_wise and tracked.layer_wise:
            self._layer_wise.spend(len(keys))
            self._step.layer_wise_loads.append(load)
            self._held.append((self._step.number, tracked))
        else:
            self._step.loads.append(load)
        tracked.load_end = end
        if saver := self._plan.get(request_id):
            saver.loads(start, end)

    def plan_step(self, output: Any) -> Step:
        step, naming, guard = self._step, self._naming, self.guard
        self._step = Step(step.number + 1)
        scheduled = output.num_scheduled_tokens
        step.reused = guard.take_reused()
        step.check = naming.order_check(step.number, bool(scheduled or self._loading))
        for request_id in output.preempted_req_ids or ():
            guard.drop_kept(request_id)
        if step.layer_wise_loads or (self._has_siblings and output.has_sync_kv_loads):
            self._plan.note_synchronous_load(step.number)
        if self._layer_wise:
            self._layer_wise.end_step()
        if scheduled:
            naming.mark_computing(step.number)
            self._plan.plan(step, scheduled, output, naming.cache_is_stale)
        elif self._config.parallel_config.data_parallel_size == 1:  # Replicas may step together.
            step.idle = self._requests.keys() <= self._loading.keys()
        step.report = not scheduled or naming.undecided or self._plan.awaits_report()
        if guard.has_pins():
            step.report = True
            guard.make_room(step, self._room_needed())
        if self._kv and self._handoffs:
            step.commit = self._handoffs.ending_prefills(scheduled)
            self._handoffs.renew_holds(self._kv)
        return step

    def step_ended(self, output: Any) -> None:
        self._naming.mark_active()
        if output.invalid_block_ids:
            self._plan.note_failed_load()
            if self._options.layer_wise:
                # vLLM evicts the bad blocks, and those after them, only if their request runs.
                self._pool.manager.evict_blocks(set(range(self._cache.num_blocks)))
                self._plan.own_cache_was_reset()
        report: Report | None = output.kv_connector_worker_meta
        for request_id in report.loaded if report else ():
            self._loading[request_id] += 1
        if output.finished_recving:
            self._loads_ended(output.finished_recving)
        if report:
            self._hear(report)

    def needs_step(self) -> bool:
        """vLLM asks only when no request can run. A pause ends, and may reset, once it is False."""
        self.guard.drop_all_kept()
        return self.guard.is_saving() or bool(self._step.ended)

    def reset(self) -> None:
        """For `reset_connector`, which vLLM passes on even if it could not reset its own cache."""
        self._naming.leave()
        self._leave_namespace()

    def close(self) -> None:
        if self._events:
            self._events.close()
        self._client.close()

    def _describe(self, tracked: _Tracked) -> None:
        if self._events and tracked.keys is not None:
            self._events.describe(tracked.request, tracked.keys)

    def _loads_ended(self, request_ids: Collection[str]) -> None:
        """Other connectors' loads are among them."""
        for request_id in request_ids:
            tracked = self._requests.get(request_id)
            failed = self._loading.pop(request_id, self._workers) < self._workers
            if not failed:
                self._naming.mark_loaded()
            if tracked is None:
                continue
            self._release(tracked)
            self._unplaced[request_id] = tracked.request
            if failed:
                # This is what `kv_load_failure_policy=recompute` does. That setting is one for all
                # connectors, and an operator may want another's failures to end their requests.
                tracked.short_loads += 1
                self._pool.manager.free(tracked.request)
                tracked.request.num_computed_tokens = 0

    def _hear(self, report: Report) -> None:
        for answer in report.answers:
            if (tracked := self._requests.get(answer.request_id)) and tracked.lookup:
                tracked.lookup.hear(answer)
        self._statuses |= report.statuses
        if len(self._statuses) == self._workers:
            statuses = self._statuses.values()
            self.guard.saves_ended(min(status.saved for status in statuses))
            self._plan.note_report(step := min(status.step for status in statuses))
            while self._held and self._held[0][0] <= step:
                self._release(self._held.popleft()[1])
        if self._naming.hear(self._statuses):
            self._leave_namespace()

    def _pool_was_reset(self) -> None:
        self._step.last_saves.clear()  # A sleep may follow, and discard their blocks.
        self._plan.own_cache_was_reset()
        if self._naming.cache_was_reset():
            self._leave_namespace()

    def _leave_namespace(self) -> None:
        """Requests under way mix old weights with new, so they save no more."""
        for tracked in self._requests.values():
            self._end_lookup(tracked)
        self._plan.clear()
        self._step.last_saves.clear()
        self._kv = None

    def _open(self) -> KVCache | None:
        if self._kv is None and (namespace := self._naming.namespace()):
            self._kv = self._client.open(self._hosts.own.namespace(namespace))
            self._step.binding = Binding(namespace, self._naming.changes, host_of(self._config))
            verb = "caches" if self._client.connected else "has no daemon yet, but will cache"
            log.info("ucmd %s %s in blocks of %d tokens", verb, namespace.model, self._block_tokens)
        return self._kv

    def _match(self, tracked: _Tracked, kv: KVCache, computed_tokens: int) -> int | None:
        """The daemon hears of every request, also of one that has nothing to load."""
        request, keys, pool = tracked.request, tracked.keys, self._pool
        assert keys is not None
        start = limit = tracked.start
        may_load = self._loads and tracked.short_loads < _MOST_SHORT_LOADS
        if may_load and not releases.skips_external_kv(request):
            limit = max(start, pool.loadable_blocks(request))
        if tracked.lookup is None:
            promised = min(self._handoffs.promised_blocks(request, kv, keys), limit)
            arrival = Arrival(promised, self._options.wait_seconds if self._client.connected else 0)
            # With windows or states, a pin is of use only at a length that a hit can have.
            pinned = pool.reusable_blocks(request.num_prompt_tokens) if pool.widest else len(keys)
            asker = Asker(
                tracked.task, tracked.salt, promised > 0, tracked.options.pin_seconds, pinned
            )
            tracked.lookup = Lookup(self._hosts, kv, request.request_id, keys, asker, arrival)
        floors = pool.floors(request, None)
        found = tracked.lookup.find(Wanted(start, limit, floors))
        if found and tracked.short_loads and start < tracked.load_end <= found.end:
            tracked.short_loads = _MOST_SHORT_LOADS  # What failed is still offered.
            found = tracked.lookup.find(Wanted(start, start, floors))
        if found is None:
            return None
        if self._saves and tracked.options.store:
            known, essential = tracked.lookup.request, self._handoffs.is_prefill(request)
            saver = Saver(pool, request, keys, known, found.present, tracked.task, essential)
            saver.starts_from(computed_tokens)
            self._plan.add(saver)
        # A layer-wise load delays the saves of its step, which a hand-off cannot wait for.
        if self._layer_wise and found.end > start and not self._hosts.others:
            is_prefill_engine = self._handoffs.has_had_prefills
            wanted = keys.between(start, found.end)
            tracked.layer_wise = not is_prefill_engine and self._layer_wise.allows(kv, wanted)
        return (found.end - start) * self._block_tokens

    def _release(self, tracked: _Tracked) -> None:
        if tracked.lookup:
            tracked.lookup.release()
        self._handoffs.release(tracked.request.request_id, self._kv)

    def _end_lookup(self, tracked: _Tracked) -> None:
        if tracked.lookup:
            tracked.lookup.end(tracked.request.num_output_tokens)
            tracked.lookup = None

    def _room_needed(self) -> int:
        lengths = (each.num_tokens - each.num_computed_tokens for each in self._unplaced.values())
        tokens = max(lengths, default=0)
        return tokens and self._most_blocks(tokens) + self._pool.manager.watermark_blocks

    def _most_blocks(self, tokens: int) -> int:
        """A generous guess at what vLLM allocates. States and drafts take a few blocks more."""
        spare = 3 + self._config.num_lookahead_tokens
        return sum(tokens // source.block_tokens + spare for source in self._sources)


def _has_ended_well(request: Any) -> bool:
    return str(request.get_finished_reason()) in ("stop", "length")


def _can_cache(config: Any, own: HostPart) -> bool:
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    # Ranks that each schedule for themselves would hang once a transfer ended earlier on one.
    if parallel.distributed_executor_backend == "external_launcher" and ranks > 1:
        log.warning("ucmd caches nothing, since each rank has a scheduler under external_launcher")
        return False
    if not own.shards:
        log.warning("ucmd caches nothing; start vLLM on a host that runs one of its workers")
    return bool(own.shards)
