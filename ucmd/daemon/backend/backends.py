"""All the drives and shared stores of a daemon, taken together."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from ucmd import _native
from ucmd.daemon.backend.backend import POLL_SECONDS, Backend, Host
from ucmd.daemon.backend.drive import Drive
from ucmd.daemon.backend.store import Store
from ucmd.daemon.backend.write_budget import WriteBudget
from ucmd.daemon.cache_settings import cache_settings
from ucmd.daemon.config import Config

_RECOVERY_SECONDS = 5.0  # How long a flush waits for a backend that has just had a fault.
_FLUSH_TRIES = 4
_EXIT_SECONDS = 2.0


class Backends:
    """Its lists are replaced and never changed, so any thread may go through them."""

    def __init__(self, host: Host) -> None:
        self.drives: list[Drive] = []
        self.stores: list[Store] = []
        self._host = host
        self._rings = host.rings
        self._retired: list[Backend] = []  # A hung worker keeps its number.
        self._drive_numbers = 0  # How many have ever been in use at once.
        self._settings: tuple[Config, int] | None = None
        self._changing = threading.Lock()

    @property
    def all(self) -> list[Backend]:
        return [*self.drives, *self.stores]

    def follow(self, config: Config, dram_bytes: int) -> None:
        """Adds and removes backends, and gives the cache its settings. The others serve on."""
        with self._changing:
            wanted = {(spec.location, spec.size, config.ssd_compress) for spec in config.ssd}
            self._replace(
                config,
                dram_bytes,
                [d for d in self.drives if (d.name, d.spec.size, d.compress) in wanted],
                [store for store in self.stores if store.url in config.store],
            )

    def reopen_registered_stores(self) -> None:
        """After a resize, what such a store has registered is no longer the arena."""
        with self._changing:
            if self._settings and any(store.registers for store in self.stores):
                others = [store for store in self.stores if not store.registers]
                self._replace(*self._settings, self.drives, others)

    def _replace(
        self, config: Config, dram_bytes: int, drives: list[Drive], stores: list[Store]
    ) -> None:
        """Keeps these, and starts whatever else the settings have."""
        leaving = [backend for backend in self.all if backend not in (*drives, *stores)]
        self.drives, self.stores = drives, stores
        for backend in leaving:
            backend.retire()
        self._retired = [b for b in (*self._retired, *leaving) if not b.supervisor.has_ended()]
        if leaving:
            self._configure(config, dram_bytes, drives, stores)
        taken = {backend.number for backend in (*self.all, *self._retired)}
        free = [n for n in range(_native.FIRST_STORE + _native.MAX_STORES) if n not in taken]
        specs = [s for s in config.ssd if all(s.location != drive.name for drive in drives)]
        urls = [url for url in config.store if all(url != store.url for store in stores)]
        drive_numbers = [n for n in free if n < _native.FIRST_STORE]
        store_numbers = free[len(drive_numbers) :]
        if len(specs) > len(drive_numbers) or len(urls) > len(store_numbers):
            raise OSError("too many that were removed have yet to stop")
        budget, compress = config.ssd_writes_per_day, config.ssd_compress
        new_drives = [
            Drive(number, spec, self._host, WriteBudget(budget), compress)
            for number, spec in zip(drive_numbers, specs, strict=False)
        ]
        new_stores = [
            Store(number, url, self._host, config.store_wait)
            for number, url in zip(store_numbers, urls, strict=False)
        ]
        self._configure(config, dram_bytes, drives + new_drives, stores + new_stores)
        self.drives, self.stores = drives + new_drives, stores + new_stores
        self._settings = config, dram_bytes
        for drive in drives:
            drive.set_budget(budget)
        for store in stores:
            store.stall_seconds = config.store_wait
        for backend in (*new_drives, *new_stores):
            backend.start()

    def _configure(
        self, config: Config, dram_bytes: int, drives: list[Drive], stores: list[Store]
    ) -> None:
        sizes = {drive.number: drive.spec.size for drive in drives}
        self._drive_numbers = max(self._drive_numbers, max(sizes, default=-1) + 1)
        drive_bytes = [sizes.get(number, 0) for number in range(self._drive_numbers)]
        numbers = [store.number for store in stores]
        with cache_settings(config, dram_bytes, drive_bytes, numbers) as settings:
            self._rings.configure(settings)

    def await_drives(self, seconds: float) -> None:
        """One that takes longer to open joins when it is ready."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(drive.is_opening() for drive in self.drives):
            time.sleep(POLL_SECONDS)

    def flush(self, opening_too: bool = True) -> None:
        """Writes what DRAM holds now to every backend that takes it, and then raises OSError if a
        store or a drive could not have it. One drive that works is enough, unless another hangs."""
        _drain(self.drives, opening_too)
        for store in self.stores:
            _drain([store], opening_too)
        failures = []
        try:
            self.save(sync=True)
        except OSError as error:
            failures.append(str(error))
        # One that has become `stalled` only now was silent for its sync.
        any_drive = any(drive.health.state in ("serving", "stalled") for drive in self.drives)
        for backend in (*(() if any_drive or failures else self.drives[:1]), *self.stores):
            if (state := backend.health.state) != "serving":
                failures.append(f"cannot write to {backend.name}: {backend.health.error or state}")
        if failures:
            raise OSError("; ".join(failures))

    def save(self, sync: bool) -> None:
        """Brings the drives' indexes up to date. Raises the first OSError, after the others."""
        failures = []
        for drive in self.drives:
            try:
                drive.save(sync)
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def describe_drives(self) -> dict[str, Any]:
        if not (present := self.drives):
            return {"capacity_bytes": 0, "used_bytes": 0, "blocks": 0, "drives": []}
        drives, queue = [drive.describe() for drive in present], present[0].stats()
        totals = ("capacity_bytes", "read_bytes", "written_bytes", "damaged_entries")
        return {
            **self._rings.drives_stats(),
            **{total: sum(drive[total] for drive in drives) for total in totals},
            "unwritten_bytes": queue["queued_bytes"],
            "skipped_blocks": queue["dropped_blocks"],
            "drives": drives,
        }

    def describe_stores(self) -> list[dict[str, Any]]:
        return [store.describe() for store in self.stores]

    def close(self) -> None:
        """Waits a moment for the workers, so that the next daemon finds their locks free."""
        deadline = time.monotonic() + _EXIT_SECONDS
        for backend in self.all:
            backend.supervisor.close()
        for backend in self.all:
            backend.supervisor.join(deadline - time.monotonic())


def _drain(backends: Sequence[Backend], opening_too: bool) -> None:
    """Waits until their one queue has passed where it ends now, or none of them takes more."""

    def may_write(backend: Backend) -> bool:
        health = backend.health
        if health.state in ("read-only", "failed"):
            return health.setbacks > 0 and time.monotonic() - health.changed_at < _RECOVERY_SECONDS
        if health.state == "serving":
            stats = backend.stats()
            return bool(stats["write_allowance"] or stats["oldest_job"] < stats["next_job"])
        return opening_too and health.state == "opening"

    def history() -> list[tuple[str, int]]:
        return [(backend.health.state, backend.health.setbacks) for backend in backends]

    for _ in range(_FLUSH_TRIES):  # A backend that comes or goes puts blocks back in the queue.
        before, target = history(), None
        while any(map(may_write, backends)):
            stats = backends[0].stats()
            if target is None and not stats["sweeping"]:
                target = stats["next_ticket"]
            serving = any(backend.health.state == "serving" for backend in backends)
            if serving and target is not None and stats["settled_ticket"] >= target:
                break
            time.sleep(POLL_SECONDS)
        if history() == before:
            return
