"""One shared store in service. It keeps a courier alive, and hands it what DRAM gains."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ucmd import _native
from ucmd.backends.shared.url import StoreUrl
from ucmd.daemon.courier_process import CourierProcess
from ucmd.ipc.text import printable

log = logging.getLogger("ucmd")

_COUNTERS = ("read", "written")
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 10.0
_FIRST_OPEN_SECONDS = 5.0
_CHECK_SECONDS = 2.0
_POLL_SECONDS = 0.002


class Station:
    """Starts as "opening". It is then "serving", or "read-only" while writes fail, or "failed"."""

    def __init__(
        self, number: int, url: StoreUrl, rings: _native.RingServer, socket: Path, wait: float
    ) -> None:
        self.name = url.name
        self.courier_pid: int | None = None
        self._number = number
        self._url = url
        self._rings = rings
        self._socket = socket
        self._wait_seconds = wait
        self._state = "opening"
        self._error: str | None = None
        self._courier: CourierProcess | None = None  # Only while it is open.
        self._sent = 0  # Of the offers that the outbox counts.
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._tried = threading.Event()
        self._closed = threading.Event()
        self._expected_by = time.monotonic() + _FIRST_OPEN_SECONDS
        threading.Thread(target=self._keep, name="ucmd-store", daemon=True).start()

    def fetch(self, probe: int) -> None:
        self._tried.wait(min(self._expected_by - time.monotonic(), self._wait_seconds))
        courier = self._courier
        if courier is None or self._stalled(courier):
            return
        wants = self._rings.probe_wants(probe)
        if wants and wants[3] > 0 and 0 in wants[2]:
            with contextlib.suppress(OSError):  # The thread that keeps the courier reports it.
                courier.fetch(wants[3], probe, *wants[:3])

    def flush(self, opening_too: bool) -> Iterator[int]:
        """Yields how many blocks are to go, and raises OSError if the store cannot have them."""
        while opening_too and not self._tried.wait(_POLL_SECONDS):
            yield 0
        target = self._rings.offer_counts(self._number)[0]
        while self._state == "serving" and self._sent < target:
            yield target - self._sent
            time.sleep(_POLL_SECONDS)
        if self._state != "serving":
            raise OSError(f"cannot write to {self.name}: {self._error or self._state}")

    def describe(self) -> dict[str, Any]:
        offered, skipped = self._rings.offer_counts(self._number)
        courier, counts = self._courier, self._counts
        return {
            "url": self.name,
            "state": "stalled" if courier and self._stalled(courier) else self._state,
            "error": self._error,
            **{f"{n}_{u}": counts[f"{n}_{u}"] for n in _COUNTERS for u in ("entries", "bytes")},
            "damaged_entries": counts["damaged_entries"],
            "skipped_blocks": skipped + counts["skipped_blocks"],
            "unsent_blocks": offered - self._sent,
        }

    def close(self) -> None:
        self._closed.set()
        if courier := self._courier:
            courier.kill("the daemon is stopping")

    def _stalled(self, courier: CourierProcess) -> bool:
        return courier.silent_seconds() > self._wait_seconds

    def _count(self, counts: Mapping[str, int]) -> None:
        with self._counting:
            self._counts.update(counts)

    def _keep(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            started, courier = time.monotonic(), None
            try:
                courier = CourierProcess(self._count)
                self.courier_pid = courier.pid
                courier.open(self._url, self._socket)
                self._courier = courier
                self._send_for_ever(courier)
            except OSError as error:
                self._courier = None
                advice = "check its address and that it is up; retrying"
                self._change("failed", str(error), f"not using %s: %s; {advice}")
            if courier:
                courier.wait()  # Or a hung mount would collect one for each retry.
            lasted = time.monotonic() - started > _LONGEST_RETRY_SECONDS * 6
            pause = min(
                max(0 if lasted else 2 * pause, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS
            )

    def _send_for_ever(self, courier: CourierProcess) -> None:
        while True:
            self._rings.offer_everything(self._number)  # The store may have missed any of it.
            refusal = self._send_until_refused(courier)
            self._change("read-only", refusal, "cannot write to %s: %s; still reading it")
            for _ in range(int(_LONGEST_RETRY_SECONDS / _CHECK_SECONDS)):
                time.sleep(_CHECK_SECONDS)
                courier.send()

    def _send_until_refused(self, courier: CourierProcess) -> str:
        if self._state != "read-only":
            self._change("serving")
        written = self._counts["written_entries"]
        while True:
            # Even an empty parcel settles those that were lost, whose blocks have left DRAM.
            spaces, entry_keys, taken = self._rings.take_offers(self._number)
            if refusal := courier.send(spaces, entry_keys) if entry_keys else courier.send():
                return refusal
            self._sent = taken
            if self._state == "read-only" and (
                self._counts["written_entries"] > written
                or not self._rings.await_offers(self._number, 0)
            ):
                self._change("serving")
            self._rings.await_offers(self._number, _CHECK_SECONDS)

    def _change(self, state: str, error: str | None = None, line: str = "") -> None:
        """A state that goes on is logged once, and before `stats` can show it."""
        error = error and " ".join(self._url.redact(error).split()).rstrip(".")
        if state != self._state and not self._closed.is_set():
            if error:
                log.warning(line, printable(self.name), printable(error))
            else:
                log.info("sharing through %s", printable(self.name))
        self._error, self._state = error, state
        self._tried.set()
