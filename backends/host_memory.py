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


def shm_free_bytes() -> int:
    if not os.access(SHM_DIRECTORY, os.W_OK):
        return 0
    return int(psutil.disk_usage(SHM_DIRECTORY).free)


def free_huge_pages() -> int:
    """Of 2 MiB each."""
    pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
    if not pool.exists():
        return 0
    return int((pool / "free_hugepages").read_text()) - int((pool / "resv_hugepages").read_text())


def lock_limit_bytes() -> int | None:
    """How much can be locked, or None for no limit. Raises the soft limit as far as it goes."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    capabilities = int(_read_table(Path("/proc/self/status"))["CapEff:"], 16)
    return None if hard == resource.RLIM_INFINITY or capabilities >> _CAP_IPC_LOCK & 1 else hard


def cgroup_room_bytes() -> int | None:
    """What the tightest memory limit around this process leaves, or None if there is none."""
    return min(_cgroup_rooms(), default=None)


def _cgroup_rooms() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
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
            if not (group / files[0]).exists():
                continue
            limit, usage = ((group / file).read_text().strip() for file in files)
            if limit != "max":
                stat = _read_table(group / "memory.stat")
                reclaimable = sum(int(stat[f"{total}{age}_file"]) for age in ("active", "inactive"))
                yield max(int(limit) - int(usage) + reclaimable, 0)


def _read_table(path: Path) -> dict[str, str]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1}
