"""The daemon's side of `ucmctl flush` and `ucmctl purge`, and the purges of `--max-age`."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from ucmd import _native
from ucmd.daemon.backend.backend import Backend, Doomed
from ucmd.daemon.backend.backends import Backends
from ucmd.ipc.client.keys import KEY_BYTES
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control

log = logging.getLogger("ucmd")

_PROGRESS_SECONDS = 0.25
# As shares of the age: how long before its time a block may go, and how often blocks are sought.
_EXPIRY_LEAD, _EXPIRY_PERIOD = 1 / 8, 1 / 16
_SHORTEST_PERIOD_SECONDS = 0.25


class Maintenance:
    def __init__(
        self, rings: _native.RingServer, backends: Backends, erase_arena: Callable[[], None]
    ) -> None:
        self._erase_arena = erase_arena
        self._rings = rings
        self._backends = backends
        self._purging = threading.Lock()
        self._max_age: float | None = None
        self._keeping_old: set[str] = set()  # Each has been warned of.
        self._age_changed = threading.Event()
        self._expirer = threading.Thread(target=self._expire, name="ucmd-expiry", daemon=True)

    def set_max_age(self, seconds: float | None) -> None:
        if seconds != self._max_age:
            self._max_age = seconds
            self._age_changed.set()
            if not self._expirer.is_alive():
                self._expirer.start()

    def flush(self, connection: socket.socket) -> None:
        try:
            with self.reporting(connection):
                self._backends.flush()
        except OSError as error:  # The backend's own line is in the log already.
            return control.send(connection, {"error": str(error)})
        drives, stores = self._backends.describe_drives(), self._backends.describe_stores()
        control.send(connection, {"ssd": drives, "stores": stores})

    def purge(self, connection: socket.socket, request: control.Message) -> None:
        """Erases namespaces, all of them for None, and salts. It goes on if the caller hangs up."""
        digests, salts = request.get("namespaces"), request.get("salts", [])
        erase = request.get("erase") is not False  # `doctor` only tidies up after its probe.
        if not isinstance(digests, list | None) or not all(
            isinstance(digest, bytes) and len(digest) == KEY_BYTES for digest in digests or ()
        ):
            raise control.MalformedMessage("a purge takes a list of namespace digests")
        if not isinstance(salts, list) or not all(type(s) is int and s > 0 for s in salts):
            raise control.MalformedMessage("a purge takes a list of salts' digests")
        progress = self.reporting(connection) if "progress" in request else contextlib.nullcontext()
        with progress, self._purging:
            doomed = Doomed(self._with_families(digests), frozenset(salts))
            reply = self._purge(doomed, self._backends.all if erase else None)
        control.send(connection, reply)

    def _with_families(self, digests: list[bytes] | None) -> frozenset[bytes | None]:
        """A namespace would go on hitting the blocks of the rest of its family."""
        spaces = self._rings.namespaces()[0] if digests != [] else []
        named = frozenset([None] if digests is None else digests)
        families = {each["family"] for each in spaces if digests is None or each["digest"] in named}
        return named | families | {each["digest"] for each in spaces if each["family"] in families}

    def _expire(self) -> None:
        while True:
            self._age_changed.clear()
            if not (age := self._max_age):
                self._age_changed.wait()
                continue
            absent = self._remove_old(self._backends.all)
            due = time.monotonic() + max(age * _EXPIRY_PERIOD, _SHORTEST_PERIOD_SECONDS)
            while (left := due - time.monotonic()) > 0:
                if self._age_changed.wait(min(left, _SHORTEST_PERIOD_SECONDS) if absent else left):
                    break
                if back := [backend for backend in absent if backend.is_open]:
                    absent = [b for b in absent if b not in back] + self._remove_old(back)

    def _remove_old(self, backends: list[Backend]) -> list[Backend]:
        """Returns those that were not there to be purged."""
        absent = [backend for backend in backends if not backend.is_open]
        with self._purging:
            if age := self._max_age:
                cutoff = max(int(1000 * (time.time() - age * (1 - _EXPIRY_LEAD))), 1)
                present = [backend for backend in backends if backend not in absent]
                missed = self._purge(Doomed(cutoff=cutoff), present)["missed"]
                for name in missed.keys() - self._keeping_old:
                    log.warning("%s keeps old blocks: %s", printable(name), printable(missed[name]))
                self._keeping_old = set(missed)
        return absent

    def _purge(self, doomed: Doomed, backends: list[Backend] | None) -> control.Message:
        """With None for the backends, it only evicts, and overwrites nothing."""
        self._rings.begin_purge(doomed.packed_digests(), list(doomed.salts))
        try:
            reply = self._remove(doomed, backends or [])
        finally:
            self._rings.end_purge(doomed.packed_digests())
        try:
            if backends is not None:
                self._erase_arena()
        except OSError as error:
            reply["missed"]["DRAM"] = str(error)
        return reply

    def _remove(self, doomed: Doomed, backends: list[Backend]) -> control.Message:
        stores = [store for store in self._backends.stores if store in backends]
        unlisted = not all(store.can_find(doomed) for store in stores)
        dram_blocks, ssd_blocks, entries = self._rings.evict_purged(unlisted, doomed.cutoff)
        with ThreadPoolExecutor(len(backends) + 1) as threads:
            erasing = {b.name: threads.submit(b.purge, doomed, entries) for b in backends}
        missed = {name: str(error) for name, done in erasing.items() if (error := done.exception())}
        purged = {s.name: s.can_find(doomed) for s in stores if s.name not in missed}
        if doomed.digests and stores and len(purged) == len(stores):
            self._rings.forget_shared(doomed.packed_digests())
        return {
            "dram_blocks": dram_blocks,
            "ssd_blocks": ssd_blocks,
            "stores": purged,
            "missed": missed,
        }

    @contextlib.contextmanager
    def reporting(self, connection: socket.socket) -> Iterator[None]:
        """Lets the caller tell long work from a hung daemon."""
        done = threading.Event()

        def report() -> None:
            with contextlib.suppress(OSError):
                while not done.wait(_PROGRESS_SECONDS):
                    size = self._backends.describe_drives().get("unwritten_bytes", 0)
                    blocks = sum(each["unsent_blocks"] for each in self._backends.describe_stores())
                    control.send(connection, {"unwritten_bytes": size, "unsent_blocks": blocks})

        (reporter := threading.Thread(target=report, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            reporter.join()
