"""A worker's saves that have not ended. No method but `wait` waits for one that is only queued.

The client copies in the order in which it is given saves, and cannot change one. So a save is cut
short, or overtaken, by cancelling it and giving the client what is left of it again.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ucmd import KVCache, Transfer
from ucmd.engine_shims.vllm.messages import Save


@dataclass(slots=True)
class _Queued:
    step: int
    save: Save
    transfer: Transfer | None = None  # None until it is started, and after it is taken back.


class SaveQueue:
    def __init__(self, windows: Sequence[int | None], counts: Counter[str]) -> None:
        self._windows = windows
        self._counts = counts
        self._started: deque[_Queued] = deque()
        self._unstarted: list[_Queued] = []  # A request's are all later than its started ones.

    def __bool__(self) -> bool:
        return bool(self._started or self._unstarted)

    def add(self, step: int, save: Save) -> None:
        self._unstarted.append(_Queued(step, save))

    def start(self, kv: KVCache, first: Collection[str] = ()) -> None:
        """The saves of the requests in `first` overtake all others."""
        if first:
            self._take_back([each for each in self._started if each.save.request_id not in first])
            self._unstarted.sort(key=lambda each: each.save.request_id not in first)
        for each in self._unstarted:
            save = each.save
            each.transfer = kv.store(
                save.keys,
                save.block_ids,
                save.parent,
                save.task,
                decoded=save.decoded,
                essential=save.essential,
                salt=save.salt,
            )
            self._started.append(each)
        self._unstarted.clear()

    def give_up(self, block_ids: Iterable[int]) -> None:
        """On return no save reads these blocks. What they can still save needs starting again."""
        if not (lost := set(block_ids)):
            return
        requests: set[str] = set()
        affected = []
        for each in self._started:  # A request's later saves must stay behind its earlier ones.
            if each.save.request_id in requests or _reads(each.save, lost):
                requests.add(each.save.request_id)
                affected.append(each)
        self._take_back(affected)
        for each in self._unstarted:
            if _reads(each.save, lost):
                each.save = self._without(each.save, lost)
        self._unstarted = [each for each in self._unstarted if each.save.keys]

    def cancel(self) -> None:
        self._take_back(list(self._started))
        for each in self._unstarted:
            self._count(0, len(each.save.keys))
        self._unstarted.clear()

    def wait(self, requests: Collection[str] | None = None) -> None:
        """For the started saves of these requests, or of all."""
        for each in self._started:
            if each.transfer and (requests is None or each.save.request_id in requests):
                each.transfer.wait()

    def reap(self) -> None:
        started = self._started
        while started and (transfer := started[0].transfer) and transfer.done():
            unsaved = len(started.popleft().save.keys) - transfer.wait()
            self._count(transfer.added, unsaved)

    def oldest_step(self, default: int) -> int:
        return min((each.step for each in (*self._started, *self._unstarted)), default=default)

    def _take_back(self, started: list[_Queued]) -> None:
        for each in reversed(started):  # Or the client would begin the next as one is cancelled.
            assert each.transfer is not None
            each.transfer.cancel()
        for each in started:
            assert each.transfer is not None
            saved = each.transfer.wait()
            self._count(each.transfer.added, 0)
            each.transfer = None
            each.save = each.save.part(saved, len(each.save.keys))
        if started:
            self._started = deque(each for each in self._started if each.transfer)
            self._unstarted[:0] = [each for each in started if each.save.keys]

    def _without(self, save: Save, lost: set[int]) -> Save:
        """A group of full attention ends the save at its first lost block. A window gets a gap."""
        end = len(save.keys)
        for window, ids in zip(self._windows, save.block_ids, strict=True):
            if window is None:
                end = next((n for n in range(end) if ids[n] in lost), end)
        self._count(0, len(save.keys) - end)
        kept = [[None if each in lost else each for each in ids] for ids in save.block_ids]
        return save._replace(block_ids=kept).part(0, end)

    def _count(self, saved: int, unsaved: int) -> None:
        self._counts["saved_blocks"] += saved
        if unsaved:
            self._counts["unsaved_blocks"] += unsaved


def _reads(save: Save, block_ids: set[int]) -> bool:
    return not all(map(block_ids.isdisjoint, save.block_ids))
