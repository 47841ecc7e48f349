"""One request's search for a prefix: in this host's daemon, the shared stores and other hosts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from ucmd import KVCache, Match
from ucmd.engine_shims.vllm.arrival import Arrival
from ucmd.engine_shims.vllm.hosts import HostPart, present_in
from ucmd.engine_shims.vllm.keys import Keys
from ucmd.engine_shims.vllm.messages import Answer, Asker, Question, Step
from ucmd.engine_shims.vllm.settings import log

_ANSWER_SECONDS = 1.0  # vLLM asks again at every step while a request waits for room.


@dataclass
class Hosts:
    """What the lookups of one engine have in common."""

    own: HostPart
    others: int
    next_step: Callable[[], Step]
    counts: Counter[str]
    numbers: Iterator[int] = field(default_factory=count)


class Wanted(NamedTuple):
    """Positions count ucmd's blocks."""

    start: int
    limit: int
    floors: dict[int, int]


class Found(NamedTuple):
    end: int  # Of the longest hit. It is the start if there is none.
    present: int  # The leading blocks that need no saving on any host.


class Lookup:
    def __init__(
        self, hosts: Hosts, kv: KVCache, request_id: str, keys: Keys, asker: Asker, arrival: Arrival
    ) -> None:
        self.request = asker.announce(kv, keys.between(0, len(keys)))  # As the daemon knows it.
        self._hosts, self._kv, self._keys, self.asker = hosts, kv, keys, asker
        self._request_id = request_id
        self._arrival = arrival
        self._wanted: Wanted | None = None
        self._match: Match | None = None
        self._expires = 0.0
        self._question: Question | None = None
        self._answers: list[Answer] = []

    def find(self, wanted: Wanted) -> Found | None:
        """None while that is not known. The blocks are held until `release`."""
        if len(self.request.keys) < len(self._keys):
            self.request.keys = self._keys.between(0, len(self._keys))
        if wanted.limit > wanted.start and not self._has_arrived(wanted):
            return None
        match = self._match
        if match is None or wanted != self._wanted or self._expires < time.monotonic():
            match = self._ask(wanted)
        if not self._hosts.others:
            return Found(match.longest, self.request.present)
        return self._agree(wanted, match)

    def hear(self, answer: Answer) -> None:
        if self._question and self._question.number == answer.number:
            self._answers.append(answer)

    def release(self) -> None:
        if self._match:
            self._kv.release(self._match.hold)
        if self._question:
            self._hosts.next_step().released.append(self._request_id)
        self._match = self._question = None

    def end(self, reply_tokens: int) -> None:
        self._question = None
        self.release()
        self.request.end(reply_tokens)
        if self._hosts.others:
            self._hosts.next_step().ended[self._request_id] = reply_tokens

    def _ask(self, wanted: Wanted) -> Match:
        floors = self._hosts.own.floors(wanted.floors) if wanted.floors else None
        earlier, match = self._match, self.request.match(wanted.start, wanted.limit, floors=floors)
        if earlier:
            self._kv.release(earlier.hold)  # Only now, so that its blocks are held throughout.
        self._wanted, self._match = wanted, match
        self._expires = time.monotonic() + _ANSWER_SECONDS
        return match

    def _has_arrived(self, wanted: Wanted) -> bool:
        arrival = self._arrival
        if arrival.ended:
            return True
        keys = self.request.keys[: wanted.limit]
        if not arrival.poll(self._kv, keys, wanted.start, lambda: self._ask(wanted).longest):
            return False
        if arrival.fell_short():
            self._hosts.counts["short_handoffs"] += 1
            log.warning_once(
                "ucmd did not get a prefill engine's blocks within wait_seconds, so they are"
                " computed again; the two engines need one daemon, or a --store in common"
            )
        return True

    def _agree(self, wanted: Wanted, match: Match) -> Found | None:
        """The other hosts hear of a miss too, so that all evict alike, but it waits for none."""
        start, limit, question = wanted.start, match.longest, self._question
        if question is None or question.start != start or question.limit < limit:
            number, keys = next(self._hosts.numbers), list(self.request.keys)
            question = Question(
                self._request_id, number, keys, self.asker, start, limit, wanted.floors
            )
            self._question, self._answers = question, []
            step = self._hosts.next_step()
            step.ended.pop(self._request_id, None)  # Of a lookup in an earlier namespace.
            step.questions.append(question)
        if len(self._answers) < self._hosts.others:
            return None if limit > start else Found(start, 0)
        lengths = set(match.lengths).intersection(*(each.lengths for each in self._answers))
        present = min(present_in(self._kv, self.request), *(a.present for a in self._answers))
        return Found(max(lengths, default=start), present)
