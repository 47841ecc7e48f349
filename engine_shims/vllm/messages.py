"""What the scheduler and the workers tell each other. vLLM pickles them between processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ucmd import BlockLayout, KVCache, Namespace, Request

BlockIds = list[list[int | None]]  # For each group. None where it has no block to copy.


class Shard(NamedTuple):
    """A worker's part of the model. Ranks that hold the same bytes give the same name."""

    name: str
    rank: int
    layouts: list[BlockLayout | None]
    packing: str  # What gives the bytes their meaning, beyond shape and dtype.
    host: str
    unwatched: str  # Why a change of its weights would go unseen, if it would.
    unblendable: str  # Why it cannot blend passages, if it cannot.
    unsplit: str = ""  # Why other tensor-parallel sizes cannot read its blocks, if they cannot.


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """Each worker gives all the shards, since vLLM drops some handshakes of context parallelism."""

    shards: list[Shard]
    has_siblings: bool  # Whether there are other connectors.


class Binding(NamedTuple):
    namespace: Namespace
    changes: int  # It holds for as long as the workers' count of changes to the weights is this.
    scheduler_host: str


class Check(Enum):
    SAMPLE = "a sample of every parameter"
    DIGEST = "that, and a digest of the weights if they were reloaded"


class Load(NamedTuple):
    request_id: str
    keys: list[bytes]
    block_ids: BlockIds
    floors: dict[int, int]
    handoff: bool


class Asker(NamedTuple):
    """What the daemons are told of a request, beside its keys."""

    task: str
    salt: str | None
    handoff: bool
    pin_seconds: float
    pin_blocks: int

    def announce(self, kv: KVCache, keys: list[bytes]) -> Request:
        if self.pin_seconds:
            kv.pin(keys[: self.pin_blocks], self.pin_seconds, salt=self.salt)
        return kv.request(keys, self.task, handoff=self.handoff)


class Question(NamedTuple):
    """A lookup for the other hosts to make."""

    request_id: str
    number: int
    keys: list[bytes]
    asker: Asker
    start: int
    limit: int
    floors: dict[int, int]


class Answer(NamedTuple):
    request_id: str
    number: int
    lengths: Sequence[int]
    present: int


class Passages(NamedTuple):
    """What a prompt begins with, and how to blend it."""

    ids: list[int]
    lengths: list[int]
    recompute: float
    salt: bytes
    adapter: tuple[int, str] | None  # Its id and its path.


class Blend(NamedTuple):
    """To vLLM this is a load, of the prompt's blocks from `start` on."""

    request_id: str
    passages: Passages
    start: int
    block_ids: list[int]
    task: str
    salt: str | None
    stores: bool


class Save(NamedTuple):
    request_id: str
    keys: list[bytes]
    block_ids: BlockIds
    parent: bytes | None
    task: str
    decoded: int
    adapter: str | None
    salt: str | None
    essential: bool  # A decoder needs it, so the eviction policy must not decline it.

    def part(self, start: int, end: int) -> Self:
        first_decoded = len(self.keys) - self.decoded
        return self._replace(
            keys=self.keys[start:end],
            block_ids=[ids[start:end] for ids in self.block_ids],
            parent=self.keys[start - 1] if start else self.parent,
            decoded=max(0, end - max(start, first_decoded)),
        )


@dataclass(slots=True)
class Step(KVConnectorMetadata):
    """A worker's orders for one step, in the order in which it follows them."""

    number: int
    binding: Binding | None = None  # Given when it changes.
    last_saves: list[Save] = field(default_factory=list)  # Of requests that have just ended.
    reused: list[int] = field(default_factory=list)  # No save may read these blocks from now on.
    check: Check | None = None
    loads: list[Load] = field(default_factory=list)
    released: list[str] = field(default_factory=list)  # Their answers' holds may end.
    questions: list[Question] = field(default_factory=list)
    ended: dict[str, int] = field(default_factory=dict)  # The tokens of each reply.
    layer_wise_loads: list[Load] = field(default_factory=list)
    # The forward pass comes here.
    blends: list[Blend] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    commit: list[str] = field(default_factory=list)  # Hand-offs, whose saves must end now.
    wanted: list[int] = field(default_factory=list)  # As `reused`, for the next step to zero.
    idle: bool = False  # Every request awaits its load, so the workers may wait for one.
    report: bool = False  # A change of the weights is reported without it.


class Status(NamedTuple):
    step: int  # The last whose forward pass it has made.
    saved: int  # The saves of every step up to this one have ended.
    checked: int  # The last step whose check has ended.
    changes: int
    since: float  # Those changes were all made before this step began.
    digest: str | None  # What `Check.DIGEST` found. Empty for the weights that it started with.


@dataclass
class Report(KVConnectorWorkerMetadata):
    statuses: dict[int, Status]  # By rank.
    loaded: list[str]  # Once for each worker that has all its blocks. Any other load has failed.
    answers: list[Answer]

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.statuses | other.statuses, self.loaded + other.loaded, self.answers + other.answers
        )
