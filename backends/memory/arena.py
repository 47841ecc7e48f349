"""The DRAM arena: allocated up front, locked, and shared with clients by descriptor."""

import contextlib
import dataclasses
import logging
import os
import resource
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ucmd import _native
from ucmd.backends.memory import table_header
from ucmd.backends.memory.arena_plan import (
    ArenaPlan,
    StartError,
    cannot_lock,
    check_lock,
    largest_size,
)
from ucmd.backends.memory.numa import NumaPlacement, choose_placement
from ucmd.backends.memory.segments import NamedSegments
from ucmd.backends.memory.table_header import NotAdoptable, TableHeader
from ucmd.ipc.text import format_size

log = logging.getLogger("ucmd")

_ALLOCATION_STEP_BYTES = 16 << 20  # Also the stripe of an interleaved arena.
_MAX_ALLOCATION_THREADS = 8


@dataclasses.dataclass
class Arena:
    """Its mapping, like its clients', reaches past its end to the most that it could grow to.

    The header never has more pages than the file, so a daemon may be killed at any point.
    """

    plan: ArenaPlan
    id: bytes
    descriptor: int
    table_descriptor: int
    mapping: _native.Mapping
    locked: bool
    numa: NumaPlacement | None
    epoch: int = 0

    def grow(self, size: int) -> None:
        """Raises StartError, and stays as it is, if it cannot."""
        plan = dataclasses.replace(self.plan, size=size)
        with contextlib.ExitStack() as undo:
            undo.callback(self.release_tail)
            with _explaining(plan):
                if os.fstat(self.descriptor).st_size < size:
                    os.ftruncate(self.descriptor, size)
                _allocate(self.mapping, self.descriptor, self.numa, range(self.plan.size, size))
            _reserve_table(self.table_descriptor, plan)
            self.locked = self.locked and _lock(self.mapping, plan, lazily=False)
            undo.pop_all()
        self.record_size(size)

    def record_size(self, size: int) -> None:
        self.plan, self.epoch = dataclasses.replace(self.plan, size=size), self.epoch + 1
        header = TableHeader(self.plan.page_bytes, self.plan.pages, self.id, self.epoch)
        header.write(self.table_descriptor)

    def release_tail(self) -> None:
        """Gives the host what lies past the end. The kernel takes it out of every mapping."""
        size = self.plan.size
        self.mapping.unlock_from(size)
        if self.plan.backing == "shm":
            os.ftruncate(self.descriptor, size)
        elif size < self.mapping.size:  # It is sealed, so that no client can cut it short.
            _native.punch_hole(self.descriptor, size, self.mapping.size - size)


def create_arena(
    plan: ArenaPlan,
    segments: NamedSegments,
    numa: str,
    make_room: Callable[[], None] = lambda: None,
) -> Arena:
    """A named arena is a draft until `segments` commits it.

    `make_room` is called once nothing but a lack of memory can stand in the way.
    """
    placement = _usable_placement(numa)
    arena_id = secrets.token_bytes(16)
    with _explaining(plan):
        if plan.backing == "shm":
            descriptor, table = segments.draft(arena_id, plan.size)
        else:
            huge_pages = plan.backing == "hugetlb"
            descriptor = _native.create_sealed_memfd("ucmd-arena", plan.size, huge_pages, True)
            table = _native.create_memfd("ucmd-table")
        mapping = _native.Mapping(descriptor, _reach(plan, None))
        if plan.lock:
            with contextlib.closing(_native.Mapping(descriptor, plan.size)) as trial:
                _lock(trial, plan, lazily=True)  # That takes no memory.
        make_room()
        _allocate(mapping, descriptor, placement, range(plan.size))
        _reserve_table(table, plan)
        TableHeader(plan.page_bytes, plan.pages, arena_id).write(table)
    locked = _lock(mapping, plan, lazily=False)
    return Arena(plan, arena_id, descriptor, table, mapping, locked, placement)


@contextlib.contextmanager
def reopen_arena(
    segments: NamedSegments,
    table: int,
    size: int | None,
    page_bytes: int,
    lock: bool | None,
    numa: str,
) -> Iterator[Arena]:
    """The arena of a table that was left, at the size that it had. It can then grow to `size`.

    It is let go again, as it was, if the block raises.
    """
    version, header = TableHeader.read(table)
    if header.page_bytes != page_bytes:
        raise NotAdoptable(f"it is in pages of {format_size(header.page_bytes)}")
    descriptor = segments.left_arena(header.arena_id)
    if descriptor is None:
        raise NotAdoptable("only its table is left")
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, descriptor)
        plan = ArenaPlan(header.pages * page_bytes, page_bytes, "shm", lock)
        status = os.fstat(descriptor)
        if not 0 < plan.size <= min(status.st_size, 512 * status.st_blocks):
            raise NotAdoptable("it has been cut short")
        try:
            plan = check_lock(plan)
            if version < table_header.FORMAT:
                old, table = table, segments.draft_table(header.arena_id)
                undo.callback(os.close, table)
                _reserve_table(table, plan)
                with _explaining(plan):
                    table_header.upgrade(old, table, header)
            _reserve_table(table, plan)
            with _explaining(plan):
                mapping = _native.Mapping(descriptor, _reach(plan, size))
            undo.callback(mapping.close)
            locked = _lock(mapping, plan, lazily=True)
        except StartError as error:
            if size and size < plan.size:  # A smaller one may work.
                raise NotAdoptable(str(error).partition(";")[0]) from None
            raise
        placement = _usable_placement(numa)
        arena = Arena(
            plan, header.arena_id, descriptor, table, mapping, locked, placement, header.epoch
        )
        yield arena
        undo.pop_all()
    if version < table_header.FORMAT:
        segments.commit_table(arena.id, table)
    arena.release_tail()  # The last daemon may have died as it resized.
    # Hits need not wait for this: clients have mappings of their own.
    threading.Thread(target=_populate, args=(mapping, plan.size), daemon=True).start()


def _reach(plan: ArenaPlan, wanted: int | None) -> int:
    """How much to map. Addresses cost nothing, unless they are limited."""
    largest = largest_size(plan.page_bytes)
    limits = (resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
    if any(limit != resource.RLIM_INFINITY for limit in limits):
        return max(min(wanted or 0, largest), plan.size)
    return max(largest, plan.size)


@contextlib.contextmanager
def _explaining(plan: ArenaPlan) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(
            f"cannot allocate {format_size(plan.size)} ({plan.backing}): {error.strerror}; "
            "lower --dram or choose another --backing"
        ) from error


def _reserve_table(table: int, plan: ArenaPlan) -> None:
    """So that caching goes on if others fill /dev/shm. Clients' lock files take no room."""
    size = plan.reserved_bytes - plan.size
    try:
        if size:
            os.posix_fallocate(table, 0, size)
    except OSError as error:
        raise StartError(
            f"cannot reserve {format_size(size)} in /dev/shm for the arena's table: "
            f"{error.strerror}; free some of it, or enlarge it (docker: --shm-size)"
        ) from None


def _populate(mapping: _native.Mapping, size: int) -> None:
    for offset in range(0, size, _ALLOCATION_STEP_BYTES):
        mapping.populate(offset, min(_ALLOCATION_STEP_BYTES, size - offset))


def _usable_placement(numa: str) -> NumaPlacement | None:
    placement = choose_placement(numa)
    try:
        if placement:
            with ThreadPoolExecutor(1) as thread:  # A thread keeps its policy, so use a spare one.
                list(thread.map(placement.apply, range(len(placement.nodes))))
    except OSError as error:
        problem = f"cannot place the arena as {placement}: {error.strerror}"
        if numa != "auto":
            raise StartError(f"{problem}; allow set_mempolicy, or pass --numa off") from None
        log.warning("%s; leaving it to the kernel", problem)
        return None
    return placement


def _allocate(
    mapping: _native.Mapping, descriptor: int, placement: NumaPlacement | None, span: range
) -> None:
    def allocate_step(offset: int) -> None:
        if placement:
            placement.apply(offset // _ALLOCATION_STEP_BYTES)
        mapping.allocate(descriptor, offset, min(_ALLOCATION_STEP_BYTES, span.stop - offset))

    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_ALLOCATION_THREADS))
    try:
        list(threads.map(allocate_step, span[::_ALLOCATION_STEP_BYTES]))
    finally:
        threads.shutdown(cancel_futures=True)


def _lock(mapping: _native.Mapping, plan: ArenaPlan, lazily: bool) -> bool:
    if plan.backing == "hugetlb":
        return True
    if plan.lock is False:
        return False
    try:
        mapping.lock(plan.size, lazily)
    except OSError as error:  # In a user namespace, the capability that we saw counts for nothing.
        cannot_lock(plan, f"{error.strerror}, so RLIMIT_MEMLOCK is too low")
        return False
    return True
