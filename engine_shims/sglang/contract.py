"""What the linker and the storage backend rely on in SGLang."""

from importlib.metadata import version

from ucmd.engine_shims.common.versions import check_engine

VERSION = version("sglang")

_CACHE = "sglang.srt.mem_cache"
_LINKER = f"{_CACHE}.unified_cache.unified_cache_linker"
_FOR_BOTH = (
    f"{_CACHE}.utils:storage_namespace_seed",  # Before it, hashes left out salts and adapters.
    "sglang.srt.arg_groups.arg_utils:namespace_of",
    "sglang.srt.plugins.hook_registry:HookRegistry._patched",
    "sglang.srt.runtime_context:RuntimeContext.config_leaf",
    "sglang.srt.runtime_context:RuntimeContext.overrides_log",
    "sglang.srt.runtime_context:process_model_config",
)
_FOR_STORAGE = (
    f"{_CACHE}.hicache_storage:HiCacheStorage.batch_exists_v2",
    f"{_CACHE}.pool_host.mha:MHATokenToKVPoolHost.get_page_buffer_meta",
    "sglang.srt.managers.cache_controller:HiCacheController.reset",
)
_FOR_LINKER = (
    "sglang.srt.distributed.communication_op:control_request_all_gather_object",
    "sglang.srt.environ:envs.SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS",
    f"{_LINKER}:UnifiedCacheLinker.prefetch",
    f"{_LINKER}:UnifiedCacheLinker.record_transfer_ready",
    f"{_LINKER}:UnifiedCacheLinker.submit_lookup",
    f"{_LINKER}:UnifiedCacheLinker.supported_load_modes",
    f"{_LINKER}:LayerWiseLoadCounter.wait_until",
    f"{_CACHE}.cache_init_params:CacheInitParams.tree_slots",
    f"{_CACHE}.device_pool_info:IndexKeyBufferInfo.page_views",
    f"{_CACHE}.device_pool_info:KVBufferLayout.NHD",
    f"{_CACHE}.hybrid_cache.linker_pool_assembler:resolve_hybrid_device_pool_group",
    f"{_CACHE}.memory_pool:DSATokenToKVPool",
    f"{_CACHE}.memory_pool:HybridLinearKVPool",
    f"{_CACHE}.memory_pool:MambaPool.get_device_pool_infos",
    f"{_CACHE}.memory_pool:MHATokenToKVPool.get_device_pool_infos",
    f"{_CACHE}.memory_pool:MLATokenToKVPool.get_device_pool_infos",
    f"{_CACHE}.swa_memory_pool:SWAKVPool",
    f"{_CACHE}.unified_radix_cache:UnifiedRadixCache.claim_kv_row",
)


def check_for_linker() -> None:
    check_engine("SGLang", VERSION, ["1.0.1"], [*_FOR_LINKER, *_FOR_BOTH])


def check_for_storage() -> None:
    check_engine("SGLang", VERSION, ["0.5.21", "1.0.1"], [*_FOR_BOTH, *_FOR_STORAGE])
