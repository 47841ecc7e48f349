"""Checks the memory, the drives, the shared stores and the GPUs."""

from collections.abc import Iterator

from ucmd.backends.memory import host_memory
from ucmd.ctl.doctor.finding import Finding, Stats, ok, warning
from ucmd.ipc.text import format_size

_SMALL_BYTES = 1 << 30
_FULL_SHM_BYTES = 1 << 20
_HUGE_PAGES_PAY_BYTES = 256 << 30
_LOCK_FIX = "Set LimitMEMLOCK=infinity or `ulimit -l unlimited`; in Docker, --cap-add IPC_LOCK."
_SHM_FIX = "Enlarge /dev/shm; in Docker, --shm-size."
_DRIVE_FIXES = {
    "opening": "Wait for its index to be read.",
    "over budget": "Raise --ssd-writes-per-day, or wait for midnight UTC.",
    "read-only": "Free space on its file system, or see `dmesg`. Writes resume by themselves.",
    "stalled": "See `dmesg` and `iostat` for the drive. It rejoins by itself.",
    "failed": "Mount or repair it. It joins by itself.",
}
_DRIVE_FIXES_BY_CAUSE = {
    "No such file": "Mount the drive, make the directory with `mkdir -p`",
    "Not a directory": "Give --ssd a directory",
    "Permission denied": "Give it and its ucmd.* files to the daemon's user, with `chown -R`",
    "Read-only file system": "Mount it for writing, outside /home, /etc and /usr for the service",
    "too little for": "Lower its size in --ssd, or free space on it",
}
_STORE_FIXES = {
    "opening": "Wait for it to answer.",
    "read-only": "Give it room, or a policy that evicts. Writes resume by themselves.",
    "stalled": "Check its load and the network, or raise --store-wait.",
    "failed": "Check its address and password, and that it is up. It rejoins by itself.",
}


def before_a_start() -> Iterator[Finding]:
    """What would hinder a daemon that was started from this shell."""
    limit, shm = host_memory.lock_limit_bytes(), host_memory.shm_free_bytes()
    if limit is not None and limit < _SMALL_BYTES:
        yield warning(f"This user may lock only {format_size(limit)}.", _LOCK_FIX)
    if shm < _SMALL_BYTES:
        yield warning(f"/dev/shm has only {format_size(shm)} free.", _SHM_FIX)


def check(stats: Stats) -> Iterator[Finding]:
    if stats["daemon"]["socket_mode"] == "666":
        yield warning(
            "Every user of this host may read and change the cache.",
            "Use --socket-group in place of --socket-mode 666.",
        )
    yield from _memory(stats["dram"], stats["host"])
    for drive in stats["ssd"]["drives"]:
        yield from _drive(drive)
    for store in stats["stores"]:
        yield from _backend(store["url"], store, _STORE_FIXES)
        if store["skipped_blocks"] > store["written_entries"] / 10:
            yield warning(
                f"{store['url']} is too slow: {store['skipped_blocks']:,} blocks left DRAM unsent.",
                "Raise --dram, or give it a faster network.",
            )
    yield from _gpus(stats["hbm"], stats["host"])


def _memory(dram: Stats, host: Stats) -> Iterator[Finding]:
    arena = f"The arena of {format_size(dram['capacity_bytes'])}"
    if dram["locked"] or dram["backing"] == "hugetlb":
        yield ok(f"{arena} is locked in memory.")
    else:
        yield warning(f"{arena} is not locked, so it can be swapped out.", _LOCK_FIX)
    shm = f"/dev/shm has {format_size(host['shm_free_bytes'])} free"
    if dram["backing"] == "shm" and host["shm_free_bytes"] < _FULL_SHM_BYTES:
        fix = f"{_SHM_FIX} The cache has reserved all that it needs, but engines use it too."
        yield warning(f"Restarts are warm, but {shm}.", fix)
    elif dram["backing"] == "shm":
        yield ok(f"Restarts are warm, and {shm}.")
    else:
        fix = f"{_SHM_FIX} Then use --backing shm."
        yield warning(f"Restarts are cold, since the arena is a {dram['backing']}; {shm}.", fix)
    idle = host["free_huge_page_bytes"]
    if dram["backing"] != "hugetlb" and idle >= dram["capacity_bytes"]:
        yield warning(
            f"{format_size(idle)} of huge pages are reserved and idle.",
            "Use --backing hugetlb, or lower vm.nr_hugepages.",
        )
    elif dram["backing"] != "hugetlb" and dram["capacity_bytes"] >= _HUGE_PAGES_PAY_BYTES:
        yield warning(
            f"Each engine needs {format_size(dram['capacity_bytes'] // 512)} of page tables.",
            "If cold restarts will do, raise vm.nr_hugepages and use --backing hugetlb.",
        )


def _drive(drive: Stats) -> Iterator[Finding]:
    """One that takes no writes is an error, since the cache is then not what was asked for."""
    fixes = dict(_DRIVE_FIXES)
    for cause, fix in _DRIVE_FIXES_BY_CAUSE.items():
        if cause in (drive["error"] or ""):
            fixes["failed"] = (
                f"{fix}. Once mended it joins by itself, but a new setting needs a restart."
            )
    yield from _backend(drive["directory"], drive, fixes, errors=("failed", "read-only"))


def _backend(
    name: str, backend: Stats, fixes: dict[str, str], errors: tuple[str, ...] = ()
) -> Iterator[Finding]:
    state = backend["state"]
    if state == "serving":
        yield ok(f"{name} is serving.")
    else:
        reason = f": {backend['error']}" if backend["error"] else ""
        finding = warning(f"{name} is {state}{reason}.", fixes[state])
        yield finding._replace(level="error") if state in errors else finding
    if damaged := backend["damaged_entries"]:
        yield warning(
            f"{name} has returned {damaged:,} damaged records, which were misses.",
            "A few are normal after a crash. If they grow, check its hardware and its writers.",
        )


def _gpus(pools: list[Stats], host: Stats) -> Iterator[Finding]:
    for pool in pools:
        if pool["state"] == "serving":
            yield ok(f"GPU {pool['gpu']} has a pool of {format_size(pool['capacity_bytes'])}.")
        else:
            yield warning(
                f"GPU {pool['gpu']} has no pool: {pool['error'] or pool['state']}.",
                "Check `nvidia-smi`, the free memory and `pip install 'ucmd[cuda]'`, then restart.",
            )
    if host["gpus"] and not pools:
        yield ok(f"The {host['gpus']} GPUs load from DRAM. --hbm would add pools to them.")
