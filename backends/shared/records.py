"""A shared store as a worker sees it: checked entries, where the store has names and bytes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from ucmd.backends.entry import Entry, Stamp
from ucmd.backends.shared.orphans import Orphans
from ucmd.backends.shared.record_format import (
    HEADER_BYTES,
    NAME_PREFIX,
    name_of,
    prefix_of,
    seal,
    stamp_of,
    unseal,
)
from ucmd.backends.shared.store import SharedStore
from ucmd.backends.shared.url import StoreUrl

MISSING, DAMAGED = 0, -1
_ASK_NAMES = 1024

Pages = Sequence[Sequence[memoryview]]  # For each entry, exactly its bytes.


class Found(NamedTuple):
    size: int  # The bytes read, or MISSING, or DAMAGED for a record that is then deleted.
    stamp: Stamp = Stamp()

    @classmethod
    def check(
        cls, entry: Entry, header: memoryview, pages: Sequence[memoryview], size: int
    ) -> "Found":
        if size == MISSING:
            return cls(MISSING)
        is_sound = unseal(entry, header, pages, size)
        return cls(size, stamp_of(header) or Stamp()) if is_sound else cls(DAMAGED)


def is_doomed(head: bytes | None, doomed: Callable[[Stamp], bool]) -> bool:
    """A store may leave a buffer as it was if the record does not fit, so zeros prove nothing."""
    stamp = stamp_of(head) if head and any(head) else None
    return stamp is not None and doomed(stamp)


class RecordStore(ABC):
    """Several threads call it at once."""

    can_purge = can_sweep = True

    def register(self, arena: memoryview) -> bool:
        """Is told, before any transfer, of most pages' memory. Returns whether it may pin that."""
        return False

    @abstractmethod
    def check(self) -> None:
        """Raises if the store does not work."""

    @abstractmethod
    def exists(
        self, entries: Sequence[Entry], before: Sequence[bytes], leading: bool = False
    ) -> list[bool]:
        """They are of one prompt, in order. `before` has the blocks that lead up to the first.

        With `leading`, the answers after the first False do not matter.
        """

    def touch(self, entries: Sequence[Entry]) -> None:
        """Marks them as used, in the order given."""
        self.exists(entries, ())

    @abstractmethod
    def read(self, entries: Sequence[Entry], pages: Pages) -> list[Found]:
        """If it raises, the store may still write to the pages."""

    @abstractmethod
    def write(self, entries: Sequence[Entry], pages: Pages) -> list[int]:
        """Returns the bytes written for each, which are 0 if the store had it."""

    def delete_orphans(self, written: Sequence[Entry]) -> None:  # noqa: B027
        """Follows a write of entries that are of no use without the blocks before them."""

    @abstractmethod
    def delete(self, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    def purge(self, digest: bytes) -> Iterator[int]:
        """Deletes every record of a namespace, and yields counts as a sign of life."""

    @abstractmethod
    def sweep(self, doomed: Callable[[Stamp], bool]) -> Iterator[int]:
        """The same for the records of any namespace, by their stamps."""


class NamedRecords(RecordStore):
    """Keeps each entry under a name of its own."""

    def __init__(self, store: SharedStore, compress: bool) -> None:
        self._store, self._compress = store, compress
        self.can_purge, self.can_sweep = store.can_delete_prefix(), store.can_list()
        self._orphans = Orphans(self._has_or_is_getting)
        self._writing: set[str] = set()

    def register(self, arena: memoryview) -> bool:
        self._store.register(arena)
        return type(self._store).register is not SharedStore.register

    def check(self) -> None:
        self._store.contains(["ucmd-ping"])

    def exists(
        self, entries: Sequence[Entry], before: Sequence[bytes], leading: bool = False
    ) -> list[bool]:
        parts = (entries[at : at + _ASK_NAMES] for at in range(0, len(entries), _ASK_NAMES))
        return [found for part in parts for found in self._store.contains(list(map(name_of, part)))]

    def read(self, entries: Sequence[Entry], pages: Pages) -> list[Found]:
        headers = [memoryview(bytearray(HEADER_BYTES)) for _ in entries]
        parts = list(zip(entries, headers, pages, strict=True))
        records = [(name_of(entry), [header, *own]) for entry, header, own in parts]
        found = [
            Found.check(*part, size)
            for part, size in zip(parts, self._store.get(records) if parts else [], strict=True)
        ]
        with contextlib.suppress(Exception):  # A read-only store is still of use.
            self.delete([e for e, each in zip(entries, found, strict=True) if each.size == DAMAGED])
        return found

    def write(self, entries: Sequence[Entry], pages: Pages) -> list[int]:
        self._writing.update(names := list(map(name_of, entries)))
        try:
            parts = zip(names, entries, pages, self._store.contains(names), strict=True)
            records = [
                (name, [] if found else seal(entry, own, self._compress))
                for name, entry, own, found in parts
            ]
            if new := [record for record in records if record[1]]:
                self._store.put(new)
        finally:
            self._writing.difference_update(names)
        return [sum(map(len, buffers)) for _, buffers in records]

    def delete_orphans(self, written: Sequence[Entry]) -> None:
        if hasattr(self._store, "contains_untouched"):  # Only Valkey and Redis need this.
            with contextlib.suppress(Exception):  # It only saves room, and may be forbidden.
                self.delete(self._orphans.find(written))

    def delete(self, entries: Sequence[Entry]) -> None:
        if entries:
            self._store.delete(list(map(name_of, entries)))

    def purge(self, digest: bytes) -> Iterator[int]:
        return self._store.delete_prefix(prefix_of(digest))

    def sweep(self, doomed: Callable[[Stamp], bool]) -> Iterator[int]:
        for names in self._store.list_names(NAME_PREFIX):
            heads = zip(
                names, self._store.get_heads(names, HEADER_BYTES) if names else [], strict=True
            )
            if chosen := [name for name, head in heads if is_doomed(head, doomed)]:
                self._store.delete(chosen)
            yield len(chosen)

    def _has_or_is_getting(self, entries: Sequence[Entry]) -> list[bool]:
        """When a lost prompt is written again, its tail's job may finish before its head's."""
        names, coming = list(map(name_of, entries)), self._writing.copy()
        found = cast(Any, self._store).contains_untouched(names)
        return [had or name in coming for name, had in zip(names, found, strict=True)]


def open_records(url: StoreUrl) -> RecordStore:
    kind: Any = url.load()
    if RecordStore in kind.__mro__:
        return cast(RecordStore, kind(url))
    return NamedRecords(kind(url.url), url.compress)
