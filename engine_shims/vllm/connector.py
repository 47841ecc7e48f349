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
from ucmd.engine_shims.vllm.settings import check_outer_role, check_settings
from ucmd.engine_shims.vllm.worker import WorkerSide


class UcmdConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads are always asynchronous: vLLM gives wrong tokens after some synchronous ones.

    It asks for no KV layout. One with the layers side by side stops vLLM from starting whenever a
    block spans several of the kernel's, as a hybrid model's does, and the copiers take any strides.
    """

    _cache_hit_source = host_hit_source()
    requires_kv_delivery = False  # A lost save is only a later miss.
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_settings(vllm_config)
        self._schedules = role is KVConnectorRole.SCHEDULER
        if self._schedules:
            self._scheduler = SchedulerSide(vllm_config, kv_cache_config)
        else:
            self._worker = WorkerSide(vllm_config, kv_cache_config)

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
        return tokens, bool(tokens)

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
        check_outer_role(self._vllm_config, outer._kv_transfer_config)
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

    def wait_for_save(self) -> None:
        self._worker.after_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return KVConnectorTransferResults(finished_recving=self._worker.poll(finished_req_ids))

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
        """vLLM calls this after the forward pass, and by then the loads are under way."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its load has ended."""

    def save_kv_layer(self, *layer: Any, **details: Any) -> None:
        """Whole blocks are saved after the pass, since a full CUDA graph skips this call."""
