"""What the scheduler and the workers tell each other. vLLM pickles them between processes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from ucmd import BlockLayout, Namespace

BlockIds = list[list[int | None]]  # For each group. None where vLLM keeps no block.


@dataclass
class Shard(KVConnectorHandshakeMetadata):
    """A worker's part of the model. Ranks that hold the same bytes give the same name."""

    name: str
    layouts: list[BlockLayout | None]
    packing: str  # What gives the bytes their meaning, beyond shape and dtype.
    host: str


class Load(NamedTuple):
    request_id: str
    keys: list[bytes]
    block_ids: BlockIds


class Save(NamedTuple):
    keys: list[bytes]
    block_ids: BlockIds
    parent: bytes | None
    task: str
    decoded: int
    adapter: str | None
    essential: bool  # A decoder needs it, so the eviction policy must not decline it.


@dataclass
class Step(KVConnectorMetadata):
    """A worker's orders for one step, in the order in which it follows them."""

    namespace: Namespace | None = None  # Given when it changes.
    reused: list[int] = field(default_factory=list)  # Saves that read these blocks must end now.
    loads: list[Load] = field(default_factory=list)
    settle: bool = False  # Earlier steps' saves must end within this step.
    saves: list[Save] = field(default_factory=list)
    commit: bool = False  # So must this step's, for a decoder is about to be told of them.
