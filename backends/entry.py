"""One shard of one block, as a job names it to a worker."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

_FIELDS = struct.Struct("<16s16s16sHHI")
_STAMP = struct.Struct("<QQ")


class Stamp(NamedTuple):
    """Whose an entry is, and since when. What ucmd 0.1 stored has zeros."""

    salt: int = 0  # A digest.
    stored_at: int = 0  # In milliseconds since 1970.

    @classmethod
    def unpack_all(cls, data: bytes) -> list["Stamp"]:
        return list(map(cls._make, _STAMP.iter_unpack(data)))

    def pack(self) -> bytes:
        return _STAMP.pack(*self)

    def is_before(self, cutoff: int) -> bool:
        return self.stored_at < cutoff


class Entry(NamedTuple):
    space: bytes  # Its namespace's digest.
    block: bytes
    parent: bytes  # The block before it in its prompt, or 16 zeros if that is not known.
    group: int
    shard: int
    size: int
    stamp: Stamp = Stamp()  # Only for a write.

    @classmethod
    def unpack_all(cls, data: bytes) -> list["Entry"]:
        return [cls(*fields) for fields in _FIELDS.iter_unpack(data)]

    @staticmethod
    def pack_all(entries: Iterable["Entry"]) -> bytes:
        return b"".join(_FIELDS.pack(*entry[:-1]) for entry in entries)
