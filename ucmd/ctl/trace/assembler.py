"""Puts the daemon's notes of lookups, loads and stores together into whole requests."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ucmd.ipc.client.keys import BlockHashes

Note = dict[str, Any]

# A request's store comes after its decoding, and a request is written once that has had time.
_OPEN_SECONDS = 600.0
_MAX_OPEN_REQUESTS = 4096


@dataclass(eq=False)
class Request:
    seconds: float
    namespace: bytes
    block_bytes: int
    looked_up: bool
    ids: list[int]
    decoded_blocks: int = 0
    task: str = ""
    number: int = 0  # The daemon's id for it, if it was looked up.
    engine_blocks: int = 0
    computed_blocks: int = 0  # The prompt's last, which its engine would not have loaded.
    groups: list[Any] = field(default_factory=list)
    reply_tokens: int = 0
    stored: bool = False  # Its store has reached the end of its prompt.


class Assembler:
    """Blocks are numbered in order of appearance, so nothing of their keys is left."""

    def __init__(self) -> None:
        self._ids: dict[bytes, dict[bytes, int]] = {}  # By namespace and key.
        self._parents: list[int | None] = []  # By id.
        self._open: deque[Request] = deque()
        self._by_number: dict[int, Request] = {}
        self._by_last_id: dict[int, Request] = {}
        self._by_any_id: dict[int, Request] = {}  # The latest open request that has the block.
        self._newest_seconds = 0.0

    @property
    def unique_blocks(self) -> int:
        return len(self._parents)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def add(self, note: Note) -> None:
        self._newest_seconds = note["seconds"]
        if note["kind"] == "end":
            if ended := self._by_number.get(note["request"]):
                ended.reply_tokens = note["reply_tokens"]
            return
        ids = self._number(note)
        if note["kind"] == "lookup":
            request = self._begin(note, ids)
            request.task = note["task"].decode(errors="replace")
            request.number, request.engine_blocks = note["request"], note["engine_keys"]
            request.computed_blocks = max(len(ids) - note["loadable_keys"], 0)
            self._by_number[request.number] = request
        elif note["kind"] == "load":
            loading = self._ending_before(ids[0])
            if loading and note["keys_before"]:
                self._extend(loading, ids)
            else:
                self._begin(note, ids)
        else:
            self._add_store(note, ids)

    def finished(self, everything: bool = False) -> Iterator[Request]:
        """Takes out the requests that are complete, in order of arrival."""
        while self._open and (
            everything
            or len(self._open) > _MAX_OPEN_REQUESTS
            or self._open[0].seconds < self._newest_seconds - _OPEN_SECONDS
        ):
            request = self._open.popleft()
            self._unlist(request)
            yield request

    def _number(self, note: Note) -> list[int]:
        known = self._ids.setdefault(note["namespace"], {})
        ids: list[int] = []
        previous = None
        for key in BlockHashes(note["parent"] + note["keys"]):
            number = known.setdefault(key, len(self._parents))
            if number == len(self._parents):
                self._parents.append(previous)
            elif self._parents[number] is None and previous is not None and previous < number:
                self._parents[number] = previous  # Parents have lower ids, so none is its own.
            ids.append(previous := number)
        return ids[1:] if note["parent"] else ids

    def _begin(self, note: Note, ids: list[int]) -> Request:
        """Keys may begin in the middle of a prompt, whose head is then filled in if it is known."""
        head = []
        parent = self._parents[ids[0]]
        while parent is not None:
            head.append(parent)
            parent = self._parents[parent]
        looked_up = note["kind"] != "store"
        request = Request(note["seconds"], note["namespace"], note["block_bytes"], looked_up, [])
        request.groups = note["groups"]
        self._open.append(request)
        self._extend(request, head[::-1] + ids)
        return request

    def _add_store(self, note: Note, ids: list[int]) -> None:
        request = self._by_any_id.get(ids[-1])
        if request is None:
            request = self._extend_by_store(note, ids)
        elif request.stored:
            return
        request.task = note["task"].decode(errors="replace") or request.task
        request.stored = request.ids[-1] == ids[-1]

    def _extend_by_store(self, note: Note, ids: list[int]) -> Request:
        """New blocks are the output of the request that they follow, or a request of their own."""
        first_new = len(ids) - 1
        while first_new > 0 and ids[first_new - 1] not in self._by_any_id:
            first_new -= 1
        request = self._ending_before(ids[first_new])
        starts_afresh = first_new > 0 and not note["keys_before"] and not note["decoded_keys"]
        if request is None or (request.stored and starts_afresh):
            request = self._begin(note, ids)
            request.decoded_blocks = note["decoded_keys"]
            return request
        new_ids = ids[first_new:]
        self._extend(request, new_ids)
        unrequested = request.looked_up or request.decoded_blocks
        request.decoded_blocks += (
            len(new_ids) if unrequested else min(note["decoded_keys"], len(new_ids))
        )
        return request

    def _ending_before(self, number: int) -> Request | None:
        parent = self._parents[number]
        return None if parent is None else self._by_last_id.get(parent)

    def _extend(self, request: Request, ids: list[int]) -> None:
        if request.ids:
            del self._by_last_id[request.ids[-1]]
        request.ids += ids
        self._by_last_id[ids[-1]] = request
        self._by_any_id.update(dict.fromkeys(ids, request))

    def _unlist(self, request: Request) -> None:
        if self._by_number.get(request.number) is request:
            del self._by_number[request.number]
        if self._by_last_id.get(request.ids[-1]) is request:
            del self._by_last_id[request.ids[-1]]
        for number in request.ids:
            if self._by_any_id.get(number) is request:
                del self._by_any_id[number]
