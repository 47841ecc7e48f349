"""The DRAM arena: allocated up front, locked, and shared with clients by descriptor."""

import contextlib
import logging
import os
import secrets
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ucmd import _native
from ucmd.backends.arena_plan import ArenaPlan, StartError, cannot_lock
from ucmd.backends.numa import NumaPlacement, choose_placement
from ucmd.backends.segments import NamedSegments, sealed_memfd
from ucmd.ipc.text import format_size

log = logging.getLogger("ucmd")

TABLE_FORMAT = 1
_TABLE_MAGIC = b"ucmdtabl"
_TABLE_HEADER = struct.Struct("<8sIIQ16s")  # Magic, format, page size, pages, arena id.
_ALLOCATION_STEP_BYTES = 16 << 20  # Also the stripe of an interleaved arena.
_MAX_ALLOCATION_THREADS = 8


@dataclass(frozen=True)
class Arena:
    plan: ArenaPlan
    id: bytes
    descriptor: int
    table_descriptor: int
    locked: bool
    numa: NumaPlacement | None


@contextlib.contextmanager
def create_arena(plan: ArenaPlan, segments: NamedSegments, numa: str) -> Iterator[Arena]:
    """On exit the names are gone. The memory returns once the last client has unmapped it."""
    placement = _usable_placement(numa)
    with contextlib.ExitStack() as stack:
        try:
            descriptor, table = _open_files(plan, segments, stack)
            mapping = _native.Mapping(descriptor, plan.size)
            stack.callback(mapping.close)
            _allocate(mapping, descriptor, placement)
            arena_id = secrets.token_bytes(16)
            header = (_TABLE_MAGIC, TABLE_FORMAT, plan.page_bytes, plan.pages, arena_id)
            os.pwrite(table, _TABLE_HEADER.pack(*header), 0)
        except OSError as error:
            raise StartError(
                f"cannot allocate {format_size(plan.size)} ({plan.backing}): {error.strerror}; "
                "lower --dram or choose another --backing"
            ) from error
        yield Arena(plan, arena_id, descriptor, table, _lock(mapping, plan), placement)


def _open_files(
    plan: ArenaPlan, segments: NamedSegments, stack: contextlib.ExitStack
) -> tuple[int, int]:
    if plan.backing == "shm":
        stack.callback(segments.remove)
        descriptor, table = segments.create(plan.size)
    else:
        table = os.memfd_create("ucmd-table")
        stack.callback(os.close, table)
        flags = os.MFD_HUGETLB | os.MFD_HUGE_2MB if plan.backing == "hugetlb" else 0
        descriptor = sealed_memfd("ucmd-arena", plan.size, flags)
    stack.callback(os.close, descriptor)
    return descriptor, table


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


def _allocate(mapping: _native.Mapping, descriptor: int, placement: NumaPlacement | None) -> None:
    def allocate_step(offset: int) -> None:
        if placement:
            placement.apply(offset // _ALLOCATION_STEP_BYTES)
        mapping.allocate(descriptor, offset, min(_ALLOCATION_STEP_BYTES, mapping.size - offset))

    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_ALLOCATION_THREADS))
    try:
        list(threads.map(allocate_step, range(0, mapping.size, _ALLOCATION_STEP_BYTES)))
    finally:
        threads.shutdown(cancel_futures=True)


def _lock(mapping: _native.Mapping, plan: ArenaPlan) -> bool:
    if plan.backing == "hugetlb":
        return True
    if plan.lock is False:
        return False
    try:
        mapping.lock()
    except OSError as error:  # In a user namespace, the capability that we saw counts for nothing.
        cannot_lock(plan, f"{error.strerror}, so RLIMIT_MEMLOCK is too low")
        return False
    return True
