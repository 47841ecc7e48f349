"""Notices a reset of vLLM's own prefix cache, of which a connector is told only on request.

Trainers that update the weights in place call `reset_prefix_cache()` and request nothing.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlock


def watch_resets(pool: Any, on_reset: Callable[[], None]) -> None:
    """A pool reports a watched block when it hands it out, or resets. The null block stays in."""

    def watch() -> None:
        stand_in = KVCacheBlock(pool.null_block.block_id, ref_cnt=2)  # At 0 it would be freed.
        pool.unpin_blocks([stand_in], notify)

    def notify(block: Any) -> None:
        watch()
        on_reset()

    watch()
