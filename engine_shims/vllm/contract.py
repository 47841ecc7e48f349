"""What the connector relies on in every release of vLLM. `releases.py` has what differs."""

import vllm

from ucmd.engine_shims.common.versions import check_engine

TESTED = ("0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0")

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
CONTRACT = (
    "vllm.v1.kv_cache_interface:KVCacheConfig.kv_tp_replicas",  # This came with 0.31.
    f"{_BASE}:KVConnectorTransferResults.finished_recving",
    f"{_BASE}:KVConnectorBase_V1.bind_kv_cache_manager",
    f"{_BASE}:KVConnectorBase_V1.build_connector_worker_meta",
    f"{_BASE}:KVConnectorBase_V1.handle_preemptions",
    f"{_BASE}:KVConnectorBase_V1.has_pending_block_frees",
    f"{_BASE}:KVConnectorBase_V1.has_pending_push_work",
    f"{_BASE}:KVConnectorBase_V1.on_new_request",
    f"{_BASE}:KVConnectorBase_V1.reset_cache",
    f"{_BASE}:KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware",
    "vllm.v1.core.block_pool:BlockPool.unpin_blocks",
    "vllm.v1.core.kv_cache_utils:DEFAULT_NONE_HASH_SEED",
    "vllm.v1.core.sched.output:KVConnectorBlockState.boundary_state_offloads",
    "vllm.v1.core.sched.output:SchedulerOutput.has_sync_kv_loads",
    "vllm.v1.kv_cache_interface:group_kernel_blocks",
)


def check_vllm() -> None:
    check_engine("vLLM", vllm.__version__, TESTED, CONTRACT)
