"""Starts a request again from its tokens when the daemon loses its KV."""

from collections.abc import Callable

import torch
from torch import Tensor

from ucmd.engine_shims.transformers.beyond.offloaded_kv import Lost, OffloadedKV
from ucmd.engine_shims.transformers.beyond.technique import Request, Run
from ucmd.ipc.faults import log

_LOSSES_ENDURED = 2  # After these, the KV stays in the process, so that the request must end.


class Recovering(Run):
    def __init__(self, request: Request, start: Callable[[OffloadedKV], Run]) -> None:
        self._request, self._start = request, start
        self._ids = torch.empty(0, dtype=torch.long)
        self._attempt: tuple[Run, OffloadedKV] | None = None
        self._losses = 0

    def feed(self, ids: Tensor) -> Tensor:
        self._ids = torch.cat([self._ids, ids])
        while True:
            if self._attempt is None:
                trusted = self._losses < _LOSSES_ENDURED and self._request.model_unchanged()
                offloaded, ids = OffloadedKV(self._request, self._ids, trusted), self._ids
                self._attempt = self._start(offloaded), offloaded
            try:
                return self._attempt[0].feed(ids)
            except Lost:
                log.warning("ucmd lost a request's KV; recomputing %d tokens", len(self._ids))
            self._losses += 1
            self.close()

    def close(self) -> None:
        if self._attempt:
            (run, offloaded), self._attempt = self._attempt, None
            run.close()
            offloaded.close()
            in_daemon = offloaded.blocks_in_daemon * self._request.block
            self._request.stored_tokens = max(in_daemon - self._request.loaded_tokens, 0)
