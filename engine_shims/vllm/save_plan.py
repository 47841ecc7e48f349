"""The requests that are being saved, and in which steps each has something to save."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ucmd.engine_shims.vllm.guard import ReuseGuard
from ucmd.engine_shims.vllm.messages import Step
from ucmd.engine_shims.vllm.saver import Saver


class SavePlan:
    """A request that decodes is left alone for as many steps as it cannot reach its next save in.

    A synchronous load, ours or another connector's, is known to have failed only after its step. So
    a request that could read its blocks saves nothing until the workers have reported on that step.
    """

    def __init__(self, guard: ReuseGuard, tokens_per_decode: int) -> None:
        self._guard = guard
        self._tokens_per_decode = tokens_per_decode
        self._savers: dict[str, Saver] = {}
        self._awake: dict[str, Saver] = {}
        self._asleep: defaultdict[int, list[Saver]] = defaultdict(list)  # By the step of waking.
        self._passes = 0
        self._synchronous_load = 0  # The last step with such a load.
        self._reported = 0
        self._own_cache_is_spoilt = False

    def add(self, saver: Saver) -> None:
        name = saver.request.request_id
        self._savers[name] = self._awake[name] = saver

    def get(self, request_id: str) -> Saver | None:
        return self._savers.get(request_id)

    def remove(self, request_id: str) -> None:
        if self._savers.pop(request_id, None):
            self._awake.pop(request_id, None)
            self._guard.drop_kept(request_id)

    def clear(self) -> None:
        self._savers.clear()
        self._awake.clear()
        self._asleep.clear()
        self._guard.drop_all_kept()

    def awaits_report(self) -> bool:
        return self._reported < self._synchronous_load

    def note_synchronous_load(self, step: int) -> None:
        self._synchronous_load = step

    def note_failed_load(self) -> None:
        """vLLM may leave the bad blocks in its own cache, where other requests find them."""
        if self.awaits_report():
            self._own_cache_is_spoilt = True
            self.clear()

    def note_report(self, step: int) -> None:
        self._reported = step

    def own_cache_was_reset(self) -> None:
        self._own_cache_is_spoilt = False

    def plan(self, step: Step, scheduled: Mapping[str, int], output: Any, is_stale: bool) -> None:
        """`is_stale` says that vLLM's own cache may have the KV of earlier weights."""
        self._passes += 1
        for saver in self._asleep.pop(self._passes, ()):
            if self._savers.get(name := saver.request.request_id) is saver:
                self._awake[name] = saver
        # In vLLM's order, since a request may hit on what an earlier one computes in this step.
        for name in [name for name in self._awake if name in scheduled]:
            saver = self._awake[name]
            if saver.waits_for is None:
                saver.waits_for = self._synchronous_load
            if saver.waits_for > self._reported:
                continue
            computed = saver.request.num_computed_tokens + scheduled[name]
            if computed >= saver.due_tokens:
                if (is_stale or self._own_cache_is_spoilt) and saver.began_with_own_cache():
                    self.remove(name)
                    continue
                states = output.kv_connector_block_state.boundary_state_offloads.get(name, ())
                if save := saver.plan(step.number, len(scheduled), computed, states):
                    step.saves.append(save)
            self._let_sleep(saver, computed)

    def _let_sleep(self, saver: Saver, computed_tokens: int) -> None:
        if computed_tokens < saver.request.num_tokens:
            return  # It prefills, by any number of tokens a step.
        passes = (saver.due_tokens - computed_tokens) // self._tokens_per_decode
        if passes > 1:
            del self._awake[saver.request.request_id]
            if saver.due_tokens < Saver.NEVER:
                self._asleep[self._passes + passes].append(saver)
