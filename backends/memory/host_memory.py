"""How much memory this process may have. The answers come before anything is allocated."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

SHM_DIRECTORY = "/dev/shm"
_CAP_IPC_LOCK = 14


def available_bytes() -> int:
    return int(psutil.virtual_memory().available)


def total_bytes() -> int:
    return int(psutil.virtual_memory().total)


def limit_bytes() -> int:
    """All that the host, and every cgroup around this process, would let it have."""
    return min([total_bytes(), *(limit for limit, _ in _cgroup_rooms(0))])


def shm_free_bytes() -> int:
    if not os.access(SHM_DIRECTORY, os.W_OK):
        return 0
    return int(psutil.disk_usage(SHM_DIRECTORY).free)


def free_huge_pages() -> int:
    """Of 2 MiB each."""
    pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
    return int(_read(pool / "free_hugepages") or 0) - int(_read(pool / "resv_hugepages") or 0)


def lock_limit_bytes() -> int | None:
    """How much can be locked, or None for no limit. Raises the soft limit as far as it goes."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    capabilities = int(_read_table(Path("/proc/self/status")).get("CapEff:", "0"), 16)
    return None if hard == resource.RLIM_INFINITY or capabilities >> _CAP_IPC_LOCK & 1 else hard


def cgroup_room_bytes(freed: int = 0) -> int | None:
    """What the tightest memory limit around this process leaves, or None if there is none.

    `freed` is shared memory that is about to go. It may be charged to another cgroup.
    """
    return min((room for _, room in _cgroup_rooms(freed)), default=None)


def _cgroup_rooms(freed: int) -> Iterator[tuple[int, int]]:
    """Each limit, and what it leaves."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, files, total = "/sys/fs/cgroup", ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            root, total = "/sys/fs/cgroup/memory", "total_"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        for level in (Path(name), *Path(name).parents):
            group = Path(root, level.relative_to("/"))
            limit, usage = (_read(group / file) for file in files)
            if limit.isdecimal():
                stat = _read_table(group / "memory.stat")
                page_cache = (stat.get(f"{total}{age}_file", 0) for age in ("active", "inactive"))
                shared = min(freed, int(stat.get(f"{total}shmem", freed)))
                room = int(limit) - int(usage or 0) + sum(map(int, page_cache)) + shared
                yield int(limit), max(room, 0)


def _read(path: Path) -> str:
    """Empty if the kernel does not offer the file. Sandboxes such as gVisor leave out many."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _read_table(path: Path) -> dict[str, str]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1}
