"""vLLM's connector interface. One instance lives in the scheduler, and one in each worker."""

from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from ucmd.engine_shims.vllm.messages import Handshake, Report, Step
from ucmd.engine_shims.vllm.metrics import PromMetrics, Stats
from ucmd.engine_shims.vllm.releases import host_hit_source
from ucmd.engine_shims.vllm.scheduler import SchedulerSide
from ucmd.engine_shims.vllm.settings import (
    Options,
    check_outer_connector,
    check_settings,
    read_options,
)
from ucmd.engine_shims.vllm.worker import WorkerSide


class UcmdConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads are asynchronous unless `layer_wise` is set, since vLLM recovers from only some failed
    synchronous ones.

    It asks for no KV layout. One with the layers side by side stops vLLM from starting whenever a
    block spans several of the kernel's, as a hybrid model's does, and the copiers take any strides.
    """

    _cache_hit_source = host_hit_source()
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_settings(vllm_config)
        self._layer_wise = read_options(vllm_config).layer_wise
        if self._layer_wise:  # vLLM reads it once it has made the connector.
            vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        self._schedules = role is KVConnectorRole.SCHEDULER
        if self._schedules:
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config)
        else:
            self._worker = WorkerSide(vllm_config, kv_cache_config)

    @property
    def requires_kv_delivery(self) -> bool:
        """A lost save is only a later miss. But this also has vLLM drop the token of a request that
        is preempted during its step, which may have come from a failed load."""
        return self._layer_wise

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return Options.read(extra_config).layer_wise

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> PromMetrics:
        return PromMetrics(*arguments)

    def shutdown(self) -> None:
        (self._scheduler if self._schedules else self._worker).close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        self._scheduler.shake_hands(next(iter(metadata.values())))

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.look_up(request, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.loads_layer_wise(request)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.step_ended(connector_output)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        return False, self._scheduler.finish(request)

    request_finished = request_finished_all_groups  # Beside a connector that takes only one group.

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.guard.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_step()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> Handshake:
        outer = get_kv_transfer_group()
        check_outer_connector(self._vllm_config, outer._kv_transfer_config)
        has_siblings = outer is not self and getattr(outer, "sub_connectors", None) != [self]
        return Handshake(self._worker.set_up(), has_siblings)

    def unregister_kv_caches(self) -> None:
        self._worker.drain()

    def restore_kv_caches(self) -> None:
        self._worker.open()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.before_forward(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        """With none bound, vLLM spares every layer its two calls."""
        if self._worker.follows_layers(connector_metadata):
            super().bind_connector_metadata(connector_metadata)

    def wait_for_save(self) -> None:
        self._worker.after_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return KVConnectorTransferResults(finished_recving=self._worker.poll(finished_req_ids))

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.end_layer_wise_loads()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()

    def get_kv_connector_stats(self) -> Stats | None:
        counts = (self._scheduler if self._schedules else self._worker).counts
        if not counts:
            return None
        stats = Stats(dict(counts))
        counts.clear()
        return stats

    def start_load_kv(self, forward_context: Any, **details: Any) -> None:
        """Other loads have begun by now. These must follow vLLM's zeroing of their blocks."""
        self._worker.start_layer_wise_loads()

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.wait_for_layer(layer_name)

    def save_kv_layer(self, *layer: Any, **details: Any) -> None:
        """Whole blocks are saved after the pass, since a full CUDA graph skips this call."""
