"""Tells hosts of each other's splits of a model. This is a stored format: see docs/architecture.md.

A block's records are named by the namespace that stored it, so a host must know a namespace to
find them. Each therefore puts its spec in one of a few records that are named by its family.
"""

import contextlib
import functools
import threading
import time
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from ucmd import _native
from ucmd.backends.entry import Entry, Stamp
from ucmd.backends.shared.records import RecordStore
from ucmd.ipc.client.keys import KEY_BYTES
from ucmd.ipc.wire.description import digest_of, parse_description

_SLOTS = 16
_RECORD_BYTES = 32 << 10
_MAX_SPEC_BYTES = 256 << 10
_MAX_FAMILIES = 1024
_LIST_SECONDS = 0.5  # How soon a new split is noticed.
_READ_SECONDS = 5.0  # And that two took the same slot at once.
_NEVER_OLD = Stamp(stored_at=1 << 62)  # A purge finds a member's later blocks by its record.


class Member(NamedTuple):
    family: bytes
    spec: _native.NamespaceSpec
    packed: bytes


@dataclass
class _Family:
    slots: dict[int, Member | None] = field(default_factory=dict)  # Those that are taken.
    listed_at: float = float("-inf")
    read_at: float = float("-inf")
    offered: set[bytes] = field(default_factory=set)  # Since it was listed.
    lock: threading.Lock = field(default_factory=threading.Lock)


@functools.lru_cache(_MAX_FAMILIES)
def member_of(packed: bytes) -> Member | None:
    """None unless it is a spec that names a family, and has the digest of its own identity."""
    with contextlib.suppress(ValueError):
        spec = _native.NamespaceSpec.unpack(packed)
        identity, *_, family = parse_description(spec.description)
        if family and spec.digest == digest_of(identity.encode()):
            return Member(family, spec, packed)
    return None


class Families:
    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._family = functools.lru_cache(_MAX_FAMILIES)(lambda digest: _Family())

    def join(self, own: Member) -> list[Member]:
        """Makes sure that the store lists this member, and returns the others."""
        family: _Family = self._family(own.family)
        with family.lock:
            if time.monotonic() > family.listed_at + _LIST_SECONDS:
                self._refresh(own.family, family)
            members = {each.spec.digest: each for each in family.slots.values() if each}
            if not members.pop(own.spec.digest, None) and own.spec.digest not in family.offered:
                family.offered.add(own.spec.digest)
                with contextlib.suppress(Exception):  # A read-only or full store is still of use.
                    self._add(own, family)
        return list(members.values())

    def take_members(self, digest: bytes) -> list[Member]:
        """For a purge, which then deletes the list too."""
        family: _Family = self._family(digest)
        with family.lock:
            self._refresh(digest, listed := _Family())
            family.slots, family.listed_at = {}, float("-inf")
        return [member for member in listed.slots.values() if member]

    def _refresh(self, digest: bytes, family: _Family) -> None:
        entries = [_entry(digest, slot) for slot in range(_SLOTS)]
        thorough = time.monotonic() > family.read_at + _READ_SECONDS
        if thorough:
            family.slots, family.read_at = {}, time.monotonic()
        # Each slot costs S3 a request, so it mostly stops at the first that is free.
        listed = self._store.exists(entries, (), leading=not thorough)
        taken = [slot for slot, found in enumerate(listed) if found]
        slots = {slot: member for slot, member in family.slots.items() if member and slot in taken}
        unread = [slot for slot in taken if slot not in slots]
        records = [memoryview(bytearray(_RECORD_BYTES)) for _ in unread]
        found = self._store.read([entries[slot] for slot in unread], [[each] for each in records])
        family.slots = dict(slots)
        for slot, record, (size, _) in zip(unread, records, found, strict=True):
            if size > 0:
                member = _decode(record)
                family.slots[slot] = member if member and member.family == digest else None
        family.listed_at = time.monotonic()
        family.offered.clear()

    def _add(self, own: Member, family: _Family) -> None:
        record = zlib.compress(own.packed).ljust(_RECORD_BYTES, b"\0")
        free = [slot for slot in range(_SLOTS) if slot not in family.slots]
        if free and len(record) == _RECORD_BYTES:
            entry = _entry(own.family, free[0])._replace(stamp=_NEVER_OLD)
            self._store.write([entry], [[memoryview(record)]])
            family.slots[free[0]] = None  # Another host may have won it, so it has to be read.


def _entry(family: bytes, slot: int) -> Entry:
    return Entry(family, slot.to_bytes(KEY_BYTES, "big"), bytes(KEY_BYTES), 0, 0, _RECORD_BYTES)


def _decode(record: memoryview) -> Member | None:
    with contextlib.suppress(zlib.error):
        return member_of(zlib.decompressobj().decompress(record, _MAX_SPEC_BYTES))
    return None
