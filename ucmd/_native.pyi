"""The C++ core. csrc/bindings/ defines it, and the headers that it wraps explain it."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

PROTOCOL_VERSION: int
RINGS_BYTES: int
MAX_LOOKUP_KEYS: int
MAX_LOCATED_KEYS: int
MAX_TASK_BYTES: int
ALL_BLOCKS: int
MAX_GROUPS: int
IN_DRAM: int
ON_SSD: int
MAX_SHARDS: int
MAX_POOLS: int
MAX_DRIVES: int
FIRST_STORE: int
MAX_STORES: int
DRIVE_PAGE_BYTES: int
ROWS_PER_BATCH: int
DAMAGED: int
FAILED: int
MAX_DESCRIPTION_BYTES: int
MAX_BLOCK_BYTES: int
MAX_RUNS: int
MAX_LAYERS: int
REGISTRATION_BYTES: int
KERNEL_SOURCE: str
ADDRESSING_SOURCE: str

def allocate_from_nodes(nodes: Sequence[int], only: bool, /) -> None: ...
def die_with_parent() -> None: ...
def create_memfd(name: str, /) -> int: ...
def create_sealed_memfd(
    name: str, size: int, /, huge_pages: bool = False, may_grow: bool = False
) -> int: ...
def punch_hole(descriptor: int, offset: int, size: int, /) -> None: ...
def default_history_bytes(capacity: int, /) -> int: ...
def table_bytes(pages: int, /) -> int: ...

class Mapping:
    def __init__(self, descriptor: int, size: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    def allocate(self, descriptor: int, offset: int, size: int, /) -> None: ...
    def populate(self, offset: int, size: int, /) -> None: ...
    def lock(self, size: int, lazily: bool, /) -> None: ...
    def unlock_from(self, offset: int, /) -> None: ...
    def close(self) -> None: ...

# The daemon's side

def policy_names() -> list[str]: ...

class TierOptions:
    def __init__(
        self,
        table: int,
        pages: int,
        page_bytes: int,
        policy: str,
        /,
        history: int | None = None,
        volumes: Sequence[int] = (),
    ) -> None: ...

class Erasure:
    def __init__(self, rings: RingServer, arena: Mapping, /) -> None: ...
    def run_pass(self) -> int:
        """Returns how many bytes it had to leave."""
    def holders(self) -> list[int]:
        """The attachments that have pinned them."""

class TieringOptions:
    def __init__(
        self,
        drives: TierOptions | None,
        max_drive_entries: int,
        store_bits: int,
        probe_seconds: float,
        /,
    ) -> None: ...

class CacheSettings:
    def __init__(
        self,
        hold_seconds: float,
        may_decline: bool,
        below: TieringOptions,
        pin_share: float,
        max_age_seconds: float,
        /,
    ) -> None: ...

class RingServer:
    def __init__(
        self, dram: TierOptions, grant_seconds: float, settings: CacheSettings, /
    ) -> None: ...
    def configure(self, settings: CacheSettings, /) -> None: ...
    def resize_dram(self, pages: int, /) -> None: ...
    def relocate(self, arena: Mapping, /) -> int:
        """Returns how many pages past the end are still in use."""
    def announce_arena(self, pages: int, epoch: int, /) -> None: ...
    def pins(self) -> list[tuple[int, bytes, int, int, int]]:
        """Returns (id, namespace, blocks, bytes, its end in milliseconds) for each."""
    def unpin(self, pin: int, /) -> bool: ...
    def watch(self, namespace: bytes, /) -> int: ...
    def unwatch(self, watcher: int, /) -> None: ...
    def changed_blocks(self, watcher: int, /) -> bytes | None: ...
    def tiers_of(self, namespace: bytes, keys: bytes, /) -> bytes: ...
    def adopt(self, alive_owners: int, /) -> None: ...
    def narrow_adoption(self, alive_owners: int, /) -> None: ...
    def attach(self, rings: int, doorbell: int, owner: int, counted: bool, /) -> int: ...
    def hang_up(self, attachment: int, /) -> bool: ...
    def detach(self, attachment: int, /) -> None: ...
    def add_pool(self, place: int, options: TierOptions, /) -> None: ...
    def disable_pool(self, place: int, /) -> None: ...
    def take_faults(self) -> list[tuple[int, str]]: ...
    def drain_recorder(self, keep_recording: bool, /) -> tuple[list[dict[str, Any]], int]:
        """Returns (notes, how many were dropped)."""
    def stats(self) -> dict[str, Any]: ...
    def ping(self) -> None: ...
    def namespaces(
        self, most: int = ..., most_bytes: int = ...
    ) -> tuple[list[dict[str, Any]], dict[str, int]]:
        """Returns (those in use or largest, the sums of the rest)."""
    def set_quotas(self, quotas: Sequence[tuple[str, float]], /) -> None: ...
    def begin_purge(self, digests: bytes, salts: Sequence[int], /) -> None: ...
    def evict_purged(self, list_entries: bool, cutoff: int, /) -> tuple[int, int, list[bytes]]:
        """Returns (DRAM's blocks, the drives' blocks, batches of their entry keys)."""
    def end_purge(self, digests: bytes, /) -> None: ...
    # The rest needs a backend.
    def backend_stats(self, backend: int, /) -> dict[str, Any]: ...
    def drives_stats(self) -> dict[str, Any]: ...
    def set_worker(self, backend: int, owner: int, /) -> None: ...
    def set_service(
        self, backend: int, readable: bool, accepts_writes: bool, resting: bool, /
    ) -> None: ...
    def allow_writes(self, backend: int, size: int, /) -> None: ...
    def sweep(self, backend: int, /) -> None: ...
    def next_job(self, backend: int, seconds: float, /) -> tuple[int, str, dict[str, Any]] | None:
        """Waits for (a job's id, its kind, its arguments)."""
    def finish_job(
        self,
        job: int,
        results: Sequence[int],
        checksums: Sequence[int],
        /,
        stamps: bytes = b"",
        siblings: Sequence[bytes] = (),
    ) -> None: ...
    def abandon_jobs(self, backend: int, /) -> None: ...
    def forget_shared(self, digests: bytes, /) -> None: ...
    def restore(self, drive: int, rows: Sequence[tuple[bytes, bytes]], /) -> None: ...
    def end_restore(self, drive: int, /) -> int: ...
    def take_changes(self, drive: int, /) -> list[tuple[bytes, bytes]]: ...
    def forget_drive(self, drive: int, /) -> None: ...
    def evict_from_drive(
        self, drive: int, digests: bytes | None, salts: Sequence[int], /
    ) -> int: ...
    def drive_releases(self, drive: int, /) -> int: ...
    def free_ranges(self, drive: int, after: int, /) -> list[tuple[int, int]]: ...

# The simulator

_Shapes = dict[int, list[tuple[int, int]]]  # By block size: each group's window and bytes.

class Trace:
    def add(
        self,
        milliseconds: float,
        task: bytes,
        block_bytes: int,
        decoded: int,
        ids: list[int],
        /,
        reply_tokens: int = 0,
        engine_blocks: int = 0,
        computed_blocks: int = 0,
    ) -> None: ...
    def sort_by_time(self) -> None: ...
    def model_engines(
        self, engines: int, pages: int, page_bytes: int, shapes: _Shapes, /
    ) -> None: ...
    @property
    def requests(self) -> int: ...
    @property
    def requested_blocks(self) -> int: ...
    @property
    def unique_blocks(self) -> int: ...
    @property
    def unique_blocks_by_size(self) -> dict[int, int]: ...

class Replay:
    def __init__(
        self,
        trace: Trace,
        policy: str,
        pages: int,
        page_bytes: int,
        history: int | None,
        may_decline: bool,
        /,
        shapes: _Shapes = ...,
        drive_pages: int = 0,
    ) -> None: ...
    def advance(self, requests: int, /) -> int: ...
    def reset_counts(self) -> None: ...
    @property
    def engine_blocks(self) -> int: ...
    @property
    def requested_blocks(self) -> int: ...
    @property
    def hit_blocks(self) -> int: ...
    @property
    def history_bytes(self) -> int: ...

# The client's side

def hash_of_key(key: bytes, /) -> bytes: ...

class NamespaceSpec:
    @staticmethod
    def unpack(packed: bytes, /) -> NamespaceSpec: ...
    @property
    def description(self) -> bytes: ...
    def shard_bytes(self, group: int, /) -> list[int]: ...
    @property
    def digest(self) -> bytes: ...
    def __init__(
        self, digest: bytes, groups: Sequence[tuple[int, Sequence[int]]], description: bytes, /
    ) -> None: ...

class Layout:
    def __init__(self, runs: Sequence[tuple[int, int, int]], blocks: int, /) -> None: ...

class Binding:
    def __init__(
        self,
        space: NamespaceSpec,
        shard: int,
        layouts: Sequence[Layout | None],
        layers: Sequence[tuple[int, int, int, int]],
        /,
    ) -> None: ...
    def prepare(
        self,
        storing: bool,
        keys: bytes | list[bytes],
        block_ids: list[list[int | None]],
        parent: bytes | None,
        task: str,
        decoded: int,
        essential: bool,
        durable: bool,
        handoff: bool,
        salt: int,
        floors: Sequence[tuple[int, int]],
        layer_wise: bool,
    ) -> Transfer: ...

_PrefixAnswer = tuple[int, int, int, bool, bytes]  # Fault, count, present, pending, body.

class Session:
    def __init__(
        self, arena: Mapping, page_bytes: int, rings: int, doorbell: int, timeout: float, /
    ) -> None: ...
    def match(
        self,
        space: NamespaceSpec,
        keys: bytes | list[bytes],
        hold_until_used: bool,
        start: int,
        limit: int,
        request: int,
        task: str,
        floor: int,
        floored_groups: Sequence[int],
        handoff: bool,
        /,
    ) -> tuple[int, int, int, bytes, int, int]:
        """Returns (fault, longest length, hold, bitmap of usable lengths, present, admitted)."""
    def locate(self, space: NamespaceSpec, keys: bytes | list[bytes], /) -> _PrefixAnswer: ...
    def prefetch(
        self, space: NamespaceSpec, keys: bytes | list[bytes], nap_seconds: float, /
    ) -> _PrefixAnswer: ...
    def pin(
        self, space: NamespaceSpec, keys: bytes | list[bytes], milliseconds: int, salt: int, /
    ) -> _PrefixAnswer: ...
    def arena(self) -> tuple[int, int]:
        """Returns (its size, its epoch)."""
    def end_request(self, space: NamespaceSpec, request: int, reply_tokens: int, /) -> None: ...
    def open(self, space: NamespaceSpec, /) -> None: ...
    def close_all_but(self, spaces: list[NamespaceSpec], /) -> None: ...
    def layer_wise_limit(self, space: NamespaceSpec, /) -> int: ...
    def has_stores(self) -> bool: ...
    def poll_stores(
        self,
        space: NamespaceSpec,
        keys: bytes | list[bytes],
        start: int,
        afresh: bool,
        for_load: bool,
        nap_seconds: float,
        /,
    ) -> bool:
        """Returns whether the shared stores are still being asked."""
    def renew(self, hold: int, /) -> bool: ...
    def drop_hold(self, hold: int, /) -> None: ...
    def hung_up(self) -> bool: ...
    def set_registered(self, size: int, epoch: int, /) -> None: ...
    def set_pools(self, pools: Sequence[tuple[int, int, bool, int, int]], /) -> None:
        """Takes (place, device, is the device's own, address, size) for each."""
    def close(self) -> None: ...

class Transfer:
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def wait(self, seconds: float, /) -> bool: ...
    def wait_layers(self, layers: int, seconds: float, /) -> bool | None:
        """False if it does not go layer by layer, and None if the time ran out."""
    def count(self) -> int: ...
    def added(self) -> int: ...

class Copier: ...

def instruction_sets() -> list[str]: ...
def cpu_copier(threads: int, instruction_set: str, /) -> Copier: ...
def packed_copier(move: Callable[[int, bool, int, list[int], memoryview], None], /) -> Copier:
    """Calls move(gate, storing, group, block ids, packed blocks) for each batch."""

class CudaSlot:
    def __init__(
        self,
        stream: int,
        event: int,
        staging: int,
        staging_bytes: int,
        bounce: int,
        bounce_bytes: int,
        host_table: int,
        host_table_bytes: int,
        device_table: int,
        device_table_bytes: int,
        /,
    ) -> None: ...

class CudaPath(Enum):
    bounced = 0
    staged = 1
    dma = 2
    kernel = 3

def cuda_copier(
    device: int,
    context: int,
    kernel: int,
    slots: Sequence[CudaSlot],
    default_path: CudaPath,
    batched_dma: bool,
    batch_bytes: int,
    device_blocks: int,
    host_blocks: int,
    /,
) -> Copier: ...
def cuda_gate(copier: Copier, stream: int, /) -> int: ...
def cuda_follow_layers(copier: Copier, transfer: Transfer, layers: int, stream: int, /) -> None: ...
def cuda_shape(layout: Layout, /) -> tuple[int, int, int]: ...
def cuda_set_paths(
    copier: Copier, layout: Layout, paths: Sequence[tuple[int, CudaPath]], /
) -> None: ...
def cuda_queue_copy(
    copier: Copier,
    layout: Layout,
    storing: bool,
    segments: Sequence[tuple[int, int, int, int]],
    arena: int,
    /,
) -> None: ...

class TransferQueue:
    def __init__(self, copier: Copier, /) -> None: ...
    def submit(self, transfer: Transfer, session: Session, gate: int, ticket: int, /) -> None: ...
    def take_ended(self) -> list[tuple[int, int, str]]: ...
    def close(self) -> None: ...
