"""Keeps vLLM from writing to a block while a save reads it, whatever became of its request.

Saves own no blocks, so they never delay a free, a preemption or a reset. The pool reports a saved
block that it hands out again, and workers wait for its save before their next forward pass.

That is too late for models whose new blocks vLLM zeroes, or fills from other blocks, before it
calls the connector. There, saved blocks are instead pinned for one step, in which the saves end.
"""

from collections.abc import Sequence
from typing import Any

from ucmd.engine_shims.vllm.messages import Step


class ReuseGuard:
    def __init__(self, pool: Any, writes_early: bool) -> None:
        self._pool = pool
        self._writes_early = writes_early
        self._reused: list[Any] = []
        self._unsettled: list[Any] = []
        self._saving = False
        self._idle = False

    def begin_step(self, step: Step, computes: bool) -> None:
        """Call it once the step's blocks are allocated."""
        if self._reused:
            step.reused = [block.block_id for block in self._reused]
            self._reused.clear()
        if self._unsettled or (self._saving and not computes):
            step.settle, self._saving = True, False
            if not self._idle:
                self._pool.free_blocks(reversed(self._unsettled))
            self._unsettled = []

    def protect(self, blocks: Sequence[Any]) -> None:
        self._saving = True
        self._pool.touch(blocks)
        if self._writes_early:
            self._unsettled += blocks
        else:
            self._pool.unpin_blocks(blocks, self._reused.append)

    def set_idle(self, idle: bool) -> None:
        """With no request nothing is allocated, and pins would only make a reset fail."""
        if idle != self._idle:
            self._idle = idle
            (self._pool.free_blocks if idle else self._pool.touch)(self._unsettled[::-1])

    def needs_step(self) -> bool:
        """An engine that has paused may give its KV memory up, so the saves must end first."""
        return self._saving

    def will_free_blocks(self) -> bool:
        return any(block.ref_cnt == 1 for block in self._unsettled)
