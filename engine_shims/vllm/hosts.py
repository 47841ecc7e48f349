"""An engine on several hosts has a daemon on each, which holds only the shards of that host.

So each host has a namespace of its own. The scheduler asks its own daemon, one worker asks on each
other host, and a hit is a length that all of them have.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ucmd import KVCache, Namespace, Request
from ucmd.engine_shims.common.identity import this_host
from ucmd.engine_shims.common.parts import digest
from ucmd.engine_shims.vllm.messages import Answer, Question, Shard, Step

T = TypeVar("T")


def host_of(config: Any) -> str:
    """Nodes of one machine, such as two pods, need not have the same daemon."""
    return f"{this_host()} {config.parallel_config.node_rank}"


class HostPart:
    """The shards that one host has, and the groups that they have layers of."""

    def __init__(self, host: str, shards: Iterable[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.host == host]
        by_group = list(zip(*(shard.layouts for shard in self.shards), strict=True))
        self._groups = [number for number, layouts in enumerate(by_group) if any(layouts)]
        self.has_all_groups = len(self._groups) == len(by_group)

    def select(self, by_group: Sequence[T]) -> list[T]:
        return [by_group[number] for number in self._groups]

    def floors(self, floors: Mapping[int, int]) -> dict[int, int]:
        return {at: floors[number] for at, number in enumerate(self._groups) if number in floors}

    def namespace(self, whole: Namespace) -> Namespace:
        names = {shard.name for shard in self.shards}
        if names == whole.shards.keys():
            return whole
        others = digest(repr((sorted(whole.shards.items()), whole.windows)))
        return replace(
            whole,
            shards={name: self.select(whole.shards[name]) for name in names},
            windows=tuple(self.select(whole.windows)),
            layout_facts={**whole.layout_facts, "all shards": others},
            labels={"shards on this host": ", ".join(sorted(names)), **whole.labels},
        )


def present_in(kv: KVCache, request: Request) -> int:
    """A host with no group of full attention lacks no block of one."""
    return request.present if None in kv.namespace.windows else len(request.keys)


@dataclass(slots=True)
class _Followed:
    request: Request
    hold: int | None = None


class LookupService:
    """Answers the scheduler's questions, in one worker of each other host."""

    def __init__(self, kv: KVCache, part: HostPart) -> None:
        self._kv, self._part = kv, part
        self._followed: dict[str, _Followed] = {}
        self._waiting: dict[str, Question] = {}

    def follow(self, step: Step) -> None:
        for name in step.released:
            self._release(name)
        for question in step.questions:
            name = question.request_id
            if name not in self._followed:
                self._followed[name] = _Followed(question.asker.announce(self._kv, question.keys))
            self._followed[name].request.keys = question.keys
            self._waiting[name] = question
        for name, reply_tokens in step.ended.items():
            self._release(name)
            self._waiting.pop(name, None)
            if followed := self._followed.pop(name, None):
                followed.request.end(reply_tokens)

    def answers(self) -> list[Answer]:
        """For the questions whose blocks have come from the shared stores, or never will."""
        answers = []
        for name, question in list(self._waiting.items()):
            start, limit, followed = question.start, question.limit, self._followed[name]
            if limit > start and not self._kv.fetch(question.keys[:limit], wait=False, start=start):
                continue
            del self._waiting[name]
            match = followed.request.match(start, limit, floors=self._part.floors(question.floors))
            self._kv.release(followed.hold)
            followed.hold = match.hold
            present = present_in(self._kv, followed.request)
            answers.append(Answer(name, question.number, match.lengths, present))
        return answers

    def _release(self, request_id: str) -> None:
        if followed := self._followed.get(request_id):
            self._kv.release(followed.hold)
            followed.hold = None
