"""What drives and shared stores have in common: a worker, its jobs, its health, and purges."""

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from ucmd import _native
from ucmd.backends.memory.arena import Arena
from ucmd.daemon.backend.health import Health
from ucmd.daemon.backend.jobs import Jobs, Refused
from ucmd.daemon.child import Child, Supervisor
from ucmd.daemon.client_locks import ClientLock
from ucmd.ipc.wire import control

POLL_SECONDS = 0.002
STALL_SECONDS = 3.0
_OPEN_SECONDS = 30.0
_UPKEEP_SECONDS = 0.5
_EXIT_SECONDS = 5.0
_STUCK_PATIENCES = 6  # For one job, while others are answered.
_LATER = " (this daemon will purge it if it comes back, but the next one will not)"
_WORKER_ENV = {
    # A store's client allocates a buffer for each record. By default glibc gives those back to the
    # kernel at once, and the page faults of the next job then cost more than its copies.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "OPENBLAS_NUM_THREADS": "1",  # Or numpy starts a thread for each core.
}


class Host(NamedTuple):
    """What the daemon gives each backend."""

    rings: _native.RingServer
    arena: Arena
    new_lock: Callable[[], ClientLock]


class Doomed(NamedTuple):
    """What a purge removes."""

    digests: frozenset[bytes | None] = frozenset()  # None stands for every namespace.
    salts: frozenset[int] = frozenset()
    cutoff: int = 0  # All that was stored before it, in milliseconds since 1970.

    def packed_digests(self) -> bytes:
        return b"".join(filter(None, self.digests))


class Backend(ABC):
    """Its worker uses the arena as an engine does: under a lock that the next daemon can see, and
    only in pages that it was given, which are not reused until it has answered or exited."""

    patience_seconds: ClassVar[float]  # After so long a silence, the worker is replaced.
    advice: ClassVar[str]  # Ends the line that says it has failed.

    def __init__(self, number: int, name: str, host: Host, stall_seconds: float) -> None:
        self.name = name
        self.health = Health(name, functools.partial(host.rings.set_service, number))
        self.supervisor = Supervisor(
            "ucmd.worker", self._serve, self._on_failure, self._on_exit, _WORKER_ENV | os.environ
        )
        self.number = number
        self._host = host
        self._rings = host.rings
        self.stall_seconds = stall_seconds
        self._jobs: Jobs | None = None  # While it is open.
        self._ending: list[Callable[[], object]] = []  # What to do once its worker has gone.
        self._purging = threading.Lock()
        self._owed = Doomed()  # Not for age: that purge comes round again.

    @property
    def is_open(self) -> bool:
        return self._jobs is not None

    def start(self) -> None:
        self.supervisor.start()

    def stats(self) -> dict[str, Any]:
        return self._rings.backend_stats(self.number)

    def purge(self, doomed: Doomed, entries: Sequence[bytes]) -> None:
        """Returns once those bytes are gone. The core must have stopped moving them.

        If it does not answer, this raises OSError, and it is purged before it serves again.
        """
        with self._purging:
            owed = Doomed(self._owed.digests | doomed.digests, self._owed.salts | doomed.salts)
            if not (jobs := self._jobs):
                self._owed = owed
                raise OSError(f"{self.health.error or self.health.state}{_LATER}")
            try:
                self._erase(jobs, doomed, entries)
            except Refused as error:
                raise Refused(self._readable(str(error))) from None
            except OSError as error:
                self._owed = owed
                jobs.child.kill(str(error))
                raise OSError(f"{self._readable(str(error))}{_LATER}") from None

    def retire(self) -> None:
        """Takes it out of service for good. Its number is free once its supervisor has ended."""
        self.health.removed()
        self.supervisor.close()
        self.supervisor.join(_EXIT_SECONDS)

    @abstractmethod
    def _open(self, jobs: Jobs) -> str:
        """Returns a line for the log."""

    @abstractmethod
    def _upkeep(self, jobs: Jobs) -> None:
        """Is called twice a second, and raises OSError if the backend is lost."""

    @abstractmethod
    def _erase(self, jobs: Jobs, doomed: Doomed, entries: Sequence[bytes]) -> None: ...

    def _readable(self, error: str) -> str:
        return " ".join(error.split()).rstrip(".")

    def _await_running_jobs(self, jobs: Jobs) -> None:
        """A write that began before a purge must not land after it."""
        first_later_job = self.stats()["next_job"]
        while self.stats()["oldest_job"] < first_later_job:
            if jobs.has_ended(POLL_SECONDS) or self.health.state == "stalled":
                raise OSError("it does not answer")

    def _serve(self, child: Child) -> None:
        lock, arena = self._host.new_lock(), self._host.arena
        jobs = Jobs(child, self._watch)
        self._ending = [lambda: jobs.has_ended(None), lock.remove]
        try:
            self._rings.set_worker(self.number, 1 << lock.bit)
            descriptors = arena.descriptor, lock.descriptor
            jobs.call(
                "attach", descriptors=descriptors, size=arena.plan.size, reach=arena.mapping.size
            )
            line = self._open(jobs)
            self._enter_service(jobs, line)
            while not jobs.has_ended(_UPKEEP_SECONDS):
                self._upkeep(jobs)
                if self.health.state == "read-only" and not self.stats()["queued_blocks"]:
                    self.health.wrote("blocks", None)  # No write is left that could show it.
        finally:
            self._jobs = None

    def _enter_service(self, jobs: Jobs, line: str) -> None:
        with self._purging:
            if any(self._owed):
                try:
                    self._erase(jobs, self._owed, ())
                except Refused as error:
                    line += f", though it refused a purge: {self._readable(str(error))}"
                self._owed = Doomed()
            relay = threading.Thread(
                target=self._relay, args=(jobs,), name="ucmd-jobs", daemon=True
            )
            relay.start()
            self._ending.append(relay.join)
            self._rings.sweep(self.number)  # It may have missed any of DRAM.
            self._jobs = jobs
            self.health.opened(line)

    def _relay(self, jobs: Jobs) -> None:
        while not jobs.child.failure:
            if job := self._rings.next_job(self.number, _UPKEEP_SECONDS / 5):
                number, kind, arguments = job
                try:
                    jobs.send(kind, arguments, functools.partial(self._finish, number, kind))
                except OSError:
                    return

    def _finish(self, job: int, kind: str, answer: control.Message) -> None:
        if "lost" in answer:  # The worker may still be using its pages.
            return
        if kind == "write" and ("error" in answer or any(answer["result"][0])):
            error = answer.get("error")
            self.health.wrote("blocks", error and self._readable(error))
        self._rings.finish_job(job, *answer.get("result", ([], [])))

    def _watch(self, jobs: Jobs) -> None:
        reads, writes = jobs.silence("exists", "read"), jobs.silence("write", "touch")
        patience = self.patience_seconds if self._jobs else _OPEN_SECONDS
        silence = jobs.silence()
        if max(reads, writes, silence, jobs.longest_wait() / _STUCK_PATIENCES) > patience:
            jobs.child.kill(f"it has not answered for {patience:.0f} s")
        slow = max(self.stall_seconds, STALL_SECONDS)  # No lookup waits for the other jobs.
        self.health.watch(reads > self.stall_seconds or silence > slow, writes > slow)

    def _on_failure(self, reason: str) -> None:
        self.health.failed(self._readable(reason), self.advice)

    def _on_exit(self, crashed: bool) -> None:
        while self._ending:
            self._ending.pop()()
        self._rings.abandon_jobs(self.number)
