"""A shared store's jobs."""

import contextlib
import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from ucmd.backends.entry import Entry, Stamp
from ucmd.backends.shared.records import open_records
from ucmd.backends.shared.url import StoreUrl
from ucmd.ipc.keys import KEY_BYTES
from ucmd.worker.job import Fatal, Outcome, unpack_places


@contextlib.contextmanager
def _fatal() -> Iterator[None]:
    """A store that cannot be read is opened afresh. It may also still be writing to our pages."""
    try:
        yield
    except Exception as error:
        raise Fatal from error


class StoreWorker:
    def __init__(self, arena: memoryview, size: int, url: dict[str, Any]) -> None:
        self._arena = arena
        self._store = open_records(StoreUrl(**url))
        self._store.check()
        store, registers = self._store, self._store.register(arena[:size])
        self.abilities = store.can_purge, store.can_sweep, registers

    def check(self) -> None:
        with _fatal():
            self._store.check()

    def exists(self, entries: bytes, before: bytes, leading: bool, **_: object) -> Outcome:
        keys = [before[at : at + KEY_BYTES] for at in range(0, len(before), KEY_BYTES)]
        groups = itertools.groupby(Entry.unpack_all(entries), attrgetter("group"))
        with _fatal():
            found = [self._store.exists(list(group), keys, leading) for _, group in groups]
        return list(map(int, itertools.chain(*found))), []

    def touch(self, entries: bytes, **_: object) -> Outcome:
        with _fatal():
            self._store.touch(Entry.unpack_all(entries))
        return [], []

    def read(
        self, entries: bytes, places: bytes, cutoff: int, **_: object
    ) -> tuple[list[int], list[int], bytes]:
        """Returns the stamps too."""
        wanted = Entry.unpack_all(entries)
        with _fatal():
            found = self._store.read(wanted, self._pages(places))
        pairs = zip(wanted, found, strict=True)
        if old := [entry for entry, (size, stamp) in pairs if size > 0 and stamp.is_before(cutoff)]:
            with contextlib.suppress(Exception):  # A read-only store is still of use.
                self._store.delete(old)  # Or it could not be stored again.
        return [each.size for each in found], [], b"".join(each.stamp.pack() for each in found)

    def write(
        self, entries: bytes, places: bytes, stamps: bytes, leading: bool, **_: object
    ) -> Outcome:
        pairs = zip(Entry.unpack_all(entries), Stamp.unpack_all(stamps), strict=True)
        stamped = [entry._replace(stamp=stamp) for entry, stamp in pairs]
        try:
            sizes = self._store.write(stamped, self._pages(places))
        except Exception:
            self.check()  # A store that is only full can still be read.
            raise
        if leading:
            self._store.delete_orphans(list(itertools.compress(Entry.unpack_all(entries), sizes)))
        return sizes, []

    def delete(self, entries: bytes) -> None:
        self._store.delete(Entry.unpack_all(entries))

    def purge(self, digest: bytes) -> Iterator[int]:
        return self._store.purge(digest)

    def sweep(self, salts: list[int], cutoff: int) -> Iterator[int]:
        """As csrc/cache/retention.h does, it takes a record of unknown salt for one of these."""
        return self._store.sweep(
            lambda stamp: stamp.salt in salts or stamp.is_before(max(cutoff, bool(salts)))
        )

    def _pages(self, places: bytes) -> list[list[memoryview]]:
        return [place.pages for place in unpack_places(self._arena, places)]
