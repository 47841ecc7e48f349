"""The loads of SGLang's `layer_wise` mode, which run beside the forward pass of their batch.

SGLang aborts a request whose load fails once it is queued. So a load is accepted only when it can
fail no more: every rank has either been granted all of it from DRAM, or has finished it.
"""

import time
from collections.abc import Sequence

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter

from ucmd import Transfer

_NO_BATCH = -1


class LayerWiseLoads(LayerWiseLoadCounter):
    """With no layers, a load ends before it is accepted."""

    def __init__(self, layers: int) -> None:
        super().__init__(layers)
        self._queued: dict[str, list[Transfer]] = {}
        self._batches: dict[int, list[Transfer]] = {}
        self._blocks: dict[Transfer, int] = {}

    def cannot_fail(self, transfers: Sequence[Transfer], blocks: int, seconds: float) -> bool:
        """Waits that long for the transfers that do not go layer by layer."""
        deadline = time.monotonic() + seconds
        try:
            return all(
                each.wait_granted() or each.wait(max(deadline - time.monotonic(), 0)) == blocks
                for each in transfers
            )
        except TimeoutError:
            return False

    def accept(self, rid: str, transfers: Sequence[Transfer], blocks: int) -> None:
        self._queued[rid] = [each for each in transfers if not each.done() or each.wait() < blocks]
        self._blocks |= dict.fromkeys(self._queued[rid], blocks)

    def cancel(self, rid: str) -> bool:
        """Its slots are about to be freed."""
        transfers = self._queued.pop(rid, None)
        self._end(transfers or ())
        return transfers is not None

    def start_batch(self) -> int:
        transfers = [each for own in self._queued.values() for each in own]
        self._queued.clear()
        if not transfers:
            return _NO_BATCH
        self.producer_index: int = self.producer_index + 1
        self._batches[self.producer_index] = transfers
        return self.producer_index

    def wait_until(self, threshold: int) -> None:
        for transfer in self._batches.get(self.consumer_index, ()):
            transfer.wait_layer(threshold)

    def finish(self, index: int) -> bool:
        """Only a GPU's own failure makes it False."""
        return self._end(self._batches.pop(index, ()))

    def reset(self) -> None:
        self._end(list(self._blocks))
        self._queued.clear()
        self._batches.clear()

    def _end(self, transfers: Sequence[Transfer]) -> bool:
        return not [each for each in transfers if each.wait() < self._blocks.pop(each)]
