"""One drive in service. The core places its blocks, and this keeps its index's rows up to date."""

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from ucmd import _native
from ucmd.backends.ssd.directory import DriveSpec, lock_directory
from ucmd.daemon.backend.backend import POLL_SECONDS, STALL_SECONDS, Backend, Doomed, Host
from ucmd.daemon.backend.jobs import Jobs, Refused
from ucmd.daemon.backend.write_budget import Row, WriteBudget
from ucmd.ipc.text import format_size, printable

log = logging.getLogger("ucmd")

_FAILED_CHECKS_TO_FAIL = 3
_COUNTS = ("used_bytes", "read_bytes", "written_bytes", "damaged_entries")


class Drive(Backend):
    patience_seconds = 30.0  # Longer than a store's, since a new worker reads the whole index.
    advice = "`ucmctl doctor` has the fix; retrying"

    def __init__(
        self, number: int, spec: DriveSpec, host: Host, budget: WriteBudget, compress: bool
    ) -> None:
        super().__init__(number, spec.location, host, STALL_SECONDS)
        self.spec = spec
        self._budget = budget
        self.compress = compress
        self._saving = threading.Lock()
        self._lock = contextlib.ExitStack()
        self._unsaved: list[Row] = []
        self._failed_checks = 0
        self._crashed = False
        self._tried = False
        self._wiped_at: int | None = None  # Its count of freed pages then.

    def describe(self) -> dict[str, Any]:
        stats, state = self.stats(), self.health.state
        return {
            "directory": self.name,
            "state": "over budget"
            if state == "serving" and not stats["write_allowance"]
            else state,
            "error": self.health.error,
            "capacity_bytes": 0 if state == "failed" else self.spec.size,
            **{name: stats[name] for name in _COUNTS},
        }

    def set_budget(self, bytes_per_day: int | None) -> None:
        if bytes_per_day != self._budget.bytes_per_day:
            self._budget.bytes_per_day = bytes_per_day
            self._rings.allow_writes(self.number, self._budget.left())

    def retire(self) -> None:
        """Its files stay, so its blocks hit again if it is added back."""
        with contextlib.suppress(OSError), self.health.writes_held():
            if jobs := self._jobs:
                self._await_running_jobs(jobs)
            self.save(sync=False)
        super().retire()
        self._rings.forget_drive(self.number)

    def is_opening(self) -> bool:
        """A damaged index takes a second worker."""
        return self.health.state == "opening" or (self.health.state == "failed" and not self._tried)

    def save(self, sync: bool) -> None:
        """Returns once the index has all changes so far. Raises OSError if it cannot."""
        if not (jobs := self._jobs):
            return

        def save_and_check() -> None:
            self._save(jobs)
            jobs.call("check")  # With nothing to save, only this shows that it answers.

        thread = ThreadPoolExecutor(1)
        saved = thread.submit(save_and_check)
        thread.shutdown(wait=False)
        while self.health.state != "stalled" and not wait([saved], POLL_SECONDS).done:
            pass
        if self.health.state == "stalled":
            raise OSError(f"{self.name} does not answer")
        try:
            saved.result()
            if sync:  # This may be slow, so a silence proves nothing.
                jobs.call("sync")
        except OSError as error:
            raise OSError(f"cannot write to {self.name}: {error}") from None

    def _save(self, jobs: Jobs) -> None:
        with self._saving:
            try:
                rows = self._budget.spend(self.stats()["written_bytes"])
                self._unsaved += rows + self._rings.take_changes(self.number)
                while self._unsaved:
                    jobs.call("save", rows=self._unsaved)
                    full = len(self._unsaved) >= _native.ROWS_PER_BATCH
                    self._unsaved = self._rings.take_changes(self.number) if full else []
            except Refused as error:
                self.health.wrote("index", str(error))
                raise
            self.health.wrote("index", None)

    def _open(self, jobs: Jobs) -> str:
        # The daemon holds this, so that a worker that is stuck cannot refuse the next one's start.
        self._lock.callback(os.close, lock_directory(self.spec))
        # LMDB is what can crash a drive's worker, and it does so on a damaged file.
        jobs.call(
            "open_drive",
            location=os.fsencode(self.spec.location),
            size=self.spec.size,
            compress=self.compress,
            new_index=self._crashed,
        )
        replaced, self._crashed, self._failed_checks = self._crashed, False, 0
        with contextlib.suppress(Refused):  # What the last worker had yet to save.
            self._save(jobs)
        self._unsaved = []
        try:
            jobs.call("rows", self._restore)
        finally:
            surplus = self._rings.end_restore(self.number)
        name = printable(self.name)
        if replaced:
            log.warning("the index in %s is damaged; starting a new one", name)
        if surplus:
            log.warning("%s loses %d blocks, for its index would not fit in memory", name, surplus)
        self._budget.start_new_day()
        self._rings.allow_writes(self.number, self._budget.left())
        return f"serving {format_size(self.spec.size)} in {self.name}"

    def _restore(self, rows: list[Row]) -> None:
        self._rings.restore(self.number, rows)
        self._budget.restore(rows[-1])

    def _upkeep(self, jobs: Jobs) -> None:
        with contextlib.suppress(Refused):
            self._save(jobs)
        try:
            jobs.call("check")
            self._failed_checks = 0
        except Refused:
            self._failed_checks += 1
            if self._failed_checks == _FAILED_CHECKS_TO_FAIL:
                raise
        if self._budget.start_new_day():
            self._rings.allow_writes(self.number, self._budget.left())

    def _erase(self, jobs: Jobs, doomed: Doomed, entries: Sequence[bytes]) -> None:
        """Blocks that were evicted earlier left their bytes too, so it wipes all free space."""
        if doomed.cutoff and self._rings.drive_releases(self.number) == self._wiped_at:
            return
        with self.health.writes_held():
            packed = None if None in doomed.digests else doomed.packed_digests()
            if doomed.digests or doomed.salts:
                self._rings.evict_from_drive(self.number, packed, list(doomed.salts))
            self._await_running_jobs(jobs)
            releases = self._rings.drive_releases(self.number)
            try:
                self._save(jobs)
                offset = 0
                while ranges := self._rings.free_ranges(self.number, offset):
                    jobs.call("erase", ranges=ranges)
                    offset = sum(ranges[-1])
                jobs.call("sync")
                self._wiped_at = releases
            except Refused as error:  # Unlike a store that may not be written, a drive should mend.
                raise OSError(str(error)) from None

    def _on_exit(self, crashed: bool) -> None:
        super()._on_exit(crashed)
        self._wiped_at = None
        self._lock.close()  # So that a drive that has failed can be unmounted.
        self._tried |= self._crashed or not crashed
        self._crashed |= crashed
        if not self.supervisor.closed:
            self._rings.forget_drive(self.number)  # The next worker may find another drive there.
