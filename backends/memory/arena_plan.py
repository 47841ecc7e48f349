"""Chooses an arena's size and backing, and checks that the host can provide them."""

import logging
from dataclasses import dataclass
from typing import Literal

from ucmd import _native
from ucmd.backends.memory import host_memory
from ucmd.ipc.text import format_size

log = logging.getLogger("ucmd")

Backing = Literal["shm", "memfd", "hugetlb"]

HUGE_PAGE_BYTES = 2 << 20
_MAX_PAGES = 1 << 31
_LARGEST_DEFAULT_BYTES = 8 << 30
_DEFAULT_SHARE = 8
_HEADROOM_BYTES = 32 << 20  # For the index and the rings to start in.


class StartError(Exception):
    """The daemon cannot start, or reload. The message says why, and what to do."""


class NoRoom(StartError):
    pass


@dataclass(frozen=True)
class ArenaPlan:
    size: int
    page_bytes: int
    backing: Backing
    lock: bool | None  # None: lock it if that is allowed.

    @property
    def pages(self) -> int:
        return self.size // self.page_bytes

    @property
    def reserved_bytes(self) -> int:
        """With its table, if that is in /dev/shm, where others could take the room to grow."""
        table = _native.table_bytes(min(self.pages, _MAX_PAGES))
        return self.size + (table if self.backing == "shm" else 0)


def plan_arena(
    size: int | None, page_bytes: int, backing: Backing | None, lock: bool | None, freed: int = 0
) -> ArenaPlan:
    """Fills in what the operator left open. What they chose is honoured or refused.

    `freed` is the bytes in /dev/shm of an old arena that the new one replaces.
    """
    if size is None:
        available = host_memory.available_bytes() + freed
        cgroup_room = host_memory.cgroup_room_bytes(freed)
        room = available if cgroup_room is None else min(available, cgroup_room)
        size = min(room // _DEFAULT_SHARE, _LARGEST_DEFAULT_BYTES)
        size = max(size - size % HUGE_PAGE_BYTES, HUGE_PAGE_BYTES)
        shm_free = host_memory.shm_free_bytes() + freed
        if (
            backing is None
            and ArenaPlan(2 * size, page_bytes, "shm", lock).reserved_bytes > shm_free
        ):
            log.warning("/dev/shm has only %s free, so the arena is a memfd", format_size(shm_free))
            backing = "memfd"
    plan = ArenaPlan(whole_pages(size, page_bytes, backing), page_bytes, backing or "shm", lock)
    check_room(plan, freed)
    return check_lock(plan)


def whole_pages(size: int, page_bytes: int, backing: Backing | None) -> int:
    unit = HUGE_PAGE_BYTES if backing == "hugetlb" else page_bytes
    if size < unit:
        raise StartError(f"--dram {format_size(size)} is less than one page of {format_size(unit)}")
    return size - size % unit


def largest_size(page_bytes: int) -> int:
    """What no arena on this host can outgrow. A cgroup's limit can be raised, so it is no bound."""
    size = min(host_memory.total_bytes(), _MAX_PAGES * page_bytes)
    return size - size % HUGE_PAGE_BYTES


def check_room(plan: ArenaPlan, freed: int = 0, held: int = 0) -> None:
    """`held` is what an arena that grows has already."""
    freed += held
    wanted = f"cannot allocate {format_size(plan.size)}"
    available = host_memory.available_bytes() + freed
    cgroup_room = host_memory.cgroup_room_bytes(freed)
    if plan.backing == "hugetlb":
        needed, free = (plan.size - held) // HUGE_PAGE_BYTES, host_memory.free_huge_pages()
        if free < needed:
            raise StartError(
                f"{wanted}: {free} huge pages of 2 MiB are free, and it takes {needed}; "
                "raise vm.nr_hugepages or lower --dram"
            )
    elif cgroup_room is not None and plan.reserved_bytes + _HEADROOM_BYTES > cgroup_room:
        raise NoRoom(
            f"{wanted}: the cgroup's memory limit leaves {format_size(cgroup_room)}; "
            "raise MemoryMax or the container's limit, or lower --dram"
        )
    elif plan.reserved_bytes + _HEADROOM_BYTES > available:
        raise NoRoom(f"{wanted}: {format_size(available)} of memory is available; lower --dram")
    elif plan.backing == "shm" and plan.reserved_bytes > (
        free := host_memory.shm_free_bytes() + freed
    ):
        raise NoRoom(
            f"{wanted}: /dev/shm has {format_size(free)} free, and with its table the arena takes "
            f"{format_size(plan.reserved_bytes)}; "
            "enlarge it (docker: --shm-size), pass --backing memfd or lower --dram"
        )
    if plan.pages > _MAX_PAGES:
        raise StartError(f"{wanted} in pages of {format_size(plan.page_bytes)}; raise --page-size")


def check_lock(plan: ArenaPlan) -> ArenaPlan:
    if plan.lock is False or plan.backing == "hugetlb":  # Huge pages are never swapped.
        return plan
    limit = host_memory.lock_limit_bytes()
    if limit is None or plan.size <= limit:
        return plan
    cannot_lock(plan, f"RLIMIT_MEMLOCK is {format_size(limit)}")
    return ArenaPlan(plan.size, plan.page_bytes, plan.backing, lock=False)


def cannot_lock(plan: ArenaPlan, cause: str) -> None:
    """Raises if locking was asked for, and otherwise warns."""
    problem = (
        f"cannot lock {format_size(plan.size)}: {cause}; "
        "set LimitMEMLOCK=infinity or `ulimit -l unlimited`, or pass --no-lock"
    )
    if plan.lock:
        raise StartError(problem)
    log.warning("running unlocked: %s", problem)
