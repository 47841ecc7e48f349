"""One shared store in service. It places and evicts its records itself."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ucmd.backends.shared.url import StoreUrl
from ucmd.daemon.backend.backend import Backend, Doomed, Host
from ucmd.daemon.backend.jobs import Jobs

_FIRST_OPEN_SECONDS = 5.0
_UPKEEPS_PER_CHECK = 4
_COUNTS = ("read_entries", "read_bytes", "written_entries", "written_bytes", "damaged_entries")


class Store(Backend):
    patience_seconds = 10.0
    advice = "check its address and that it is up; retrying"

    def __init__(self, number: int, url: StoreUrl, host: Host, wait_seconds: float) -> None:
        super().__init__(number, url.name, host, wait_seconds)
        self.url = url
        self.registers = True  # Whether its worker has pinned the arena's pages, for all we know.
        self._can_purge = self._can_sweep = False
        self._upkeeps = 0

    def start(self) -> None:
        self.health.expect(_FIRST_OPEN_SECONDS)
        super().start()

    def describe(self) -> dict[str, Any]:
        state, stats = self.health.state, self.stats()
        return {
            "url": self.name,
            "state": state,
            "error": self.health.error,
            **{name: stats[name] for name in _COUNTS},
            "skipped_blocks": stats["dropped_blocks"],
            "unsent_blocks": stats["queued_blocks"],
        }

    def can_find(self, doomed: Doomed) -> bool:
        """Whether a purge reaches the records that this host no longer has."""
        return self._can_sweep if doomed.salts or doomed.cutoff else self._can_purge

    def _open(self, jobs: Jobs) -> str:
        # The URL goes down the socket, where `ps` cannot see its password.
        abilities = jobs.call("open_store", url=dataclasses.asdict(self.url))
        self._can_purge, self._can_sweep, self.registers = abilities
        return f"sharing through {self.name}"

    def _upkeep(self, jobs: Jobs) -> None:
        self._upkeeps += 1
        if self._upkeeps % _UPKEEPS_PER_CHECK == 0:
            jobs.call("check")

    def _erase(self, jobs: Jobs, doomed: Doomed, entries: Sequence[bytes]) -> None:
        self._await_running_jobs(jobs)
        for digest in filter(None, doomed.digests if self._can_purge else ()):
            jobs.call("purge", digest=digest)
        if self._can_sweep and (doomed.salts or doomed.cutoff):
            jobs.call("sweep", salts=list(doomed.salts), cutoff=doomed.cutoff)
        for batch in () if self.can_find(doomed) else entries:
            jobs.call("delete", entries=batch)

    def _readable(self, error: str) -> str:
        return super()._readable(self.url.redact(error).partition("\n")[0])
