"""What differs between vLLM's releases. No other module of the connector asks which one it is in.

`backports.py` gives the releases before 0.35 what they lack altogether.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import vllm
from packaging.version import Version
from vllm.v1.core import kv_cache_utils

RELEASE = Version(vllm.__version__).release[:2]


class CacheGroup(NamedTuple):
    """One of vLLM's KV cache groups."""

    manager: str  # The name of its manager's class.
    specs: dict[str, Any]  # By layer, for this pipeline stage.
    block_tokens: int  # Over all the ranks that share a block's tokens out.
    is_cached: bool  # Whether vLLM's own prefix cache keeps it.
    is_transferable: bool
    reach: int  # How many earlier tokens a window or a chunk can need.


def cache_groups(config: Any, cache: Any) -> list[CacheGroup]:
    groups = []
    for group in cache.kv_cache_groups:
        if RELEASE >= (0, 35):
            manager, specs, policy = group.manager_cls, group.kv_cache_specs, group
            params = group.manager_config.params
            keeps_states = getattr(params, "enable_prefix_caching", True)
        else:
            from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

            policy = group.kv_cache_spec
            mixed = getattr(policy, "kv_cache_specs", {})
            specs = {layer: mixed.get(layer, policy) for layer in group.layer_names}
            params = next(iter(mixed.values()), policy)
            manager = KVCacheSpecRegistry.get_manager_class(params, group.role)
            keeps_states = getattr(params, "mamba_cache_mode", "align") == "align"
        reach = 0
        if manager.__name__ == "ChunkedLocalAttentionManager":
            reach = params.attention_chunk_size - 1
        if manager.__name__.endswith("SlidingWindowManager"):
            reach = params.sliding_window - 1 + params.extra_retained_tokens
        ranks = config.parallel_config.decode_context_parallel_size if policy.dcp_sharded else 1
        is_cached = policy.prefix_cacheable and keeps_states
        tokens = policy.block_size * ranks
        groups.append(
            CacheGroup(manager.__name__, specs, tokens, is_cached, group.enable_kv_transfer, reach)
        )
    return groups


def hash_block_tokens(config: Any, cache: Any) -> int:
    if RELEASE >= (0, 32):
        return int(cache.hash_block_size)
    return int(kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)[1])


def hash_lookahead_tokens(config: Any) -> int:
    """How many tokens past a block its hash covers, since a draft's KV depends on them."""
    return int(config.num_hash_lookahead_tokens) if RELEASE >= (0, 33) else 0


def block_hasher(tokens: int, hash_function: Any, lookahead: int) -> Callable[[Any], list[bytes]]:
    more = [lookahead] if RELEASE >= (0, 33) else []
    hasher: Callable[[Any], list[bytes]]
    hasher = kv_cache_utils.get_request_block_hasher(tokens, hash_function, *more)
    return hasher


def skips_external_kv(request: Any) -> bool:
    if RELEASE >= (0, 34):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def recovers_from_synchronous_loads() -> bool:
    return RELEASE >= (0, 36)


def media_id_is_hash(name: str) -> bool:
    """If not, a client chose it."""
    if RELEASE >= (0, 35):
        return name.startswith("content:")
    return re.fullmatch("[0-9a-f]{64,}", name) is not None


def media_has_data(feature: Any) -> bool:
    """Data in shared memory reaches the scheduler only as its address."""
    if not feature.data or "address" in feature.data:
        return False
    return not (RELEASE >= (0, 35) and feature.is_metadata_only)


def host_hit_source() -> Any:
    if RELEASE < (0, 32):
        return None
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    return CacheHitSource.HOST


def loaded_models() -> list[Any]:
    """The worker's model and its draft, perhaps among others."""
    if RELEASE < (0, 35):
        return backports.loaded_models()
    from vllm.model_executor.model_loader import base_loader

    return list(base_loader._MODEL_LOADERS)


def reload_validator() -> type:
    """`reload_weights` first calls `validate_weight_reload` on a model's modules of this class."""
    if RELEASE < (0, 35):
        return backports.WeightReloadValidator
    from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

    return WeightReloadValidator  # type: ignore[no-any-return]


if RELEASE < (0, 35):
    from ucmd.engine_shims.vllm import backports

    backports.install(tells_of_sleep=RELEASE >= (0, 33))
