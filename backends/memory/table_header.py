"""The header of an arena's table, and its upgrade. See docs/architecture.md for the format."""

import os
import struct
from typing import NamedTuple

FORMAT = 2
_MAGIC = b"ucmdtabl"
_FIELDS = struct.Struct("<8sIIQ16sI")  # Magic, format, and then the fields of TableHeader.
_RECORD_COUNT = struct.Struct("<64xI")
_HEADER_BYTES = 4096
_OLD_RECORD_BYTES, _RECORD_BYTES = 80, 96
_RECORDS_PER_STEP = 1 << 12


class NotAdoptable(Exception):
    """Says why the arena that a dead daemon left cannot be used."""


class TableHeader(NamedTuple):
    page_bytes: int
    pages: int
    arena_id: bytes
    epoch: int = 0  # How often the arena has been resized.

    @classmethod
    def read(cls, table: int) -> tuple[int, "TableHeader"]:
        """Returns also the format."""
        data = os.pread(table, _FIELDS.size, 0).ljust(_FIELDS.size, b"\0")
        magic, version, *fields = _FIELDS.unpack(data)
        if magic != _MAGIC:
            raise NotAdoptable("its table has no header")
        if not 1 <= version <= FORMAT:
            raise NotAdoptable(f"it has format {version}, and this release reads up to {FORMAT}")
        return version, cls(*fields)

    def write(self, table: int) -> None:
        os.pwrite(table, _FIELDS.pack(_MAGIC, FORMAT, *self), 0)


def upgrade(old: int, new: int, header: TableHeader) -> None:
    """Copies a table of format 1. Each record gains a stamp of zeros: no salt or time is known."""
    start = os.pread(old, _HEADER_BYTES, 0).ljust(_HEADER_BYTES, b"\0")
    (count,) = _RECORD_COUNT.unpack_from(start)
    if _HEADER_BYTES + count * _OLD_RECORD_BYTES > os.fstat(old).st_size:
        raise NotAdoptable("its entry table is damaged")
    stamp = bytes(_RECORD_BYTES - _OLD_RECORD_BYTES)
    with open(new, "r+b", closefd=False) as file:
        file.write(start)
        for first in range(0, count, _RECORDS_PER_STEP):
            size = min(count - first, _RECORDS_PER_STEP) * _OLD_RECORD_BYTES
            records = os.pread(old, size, _HEADER_BYTES + first * _OLD_RECORD_BYTES)
            parts = struct.iter_unpack(f"{_OLD_RECORD_BYTES}s", records)
            file.write(b"".join(record + stamp for (record,) in parts))
    header.write(new)
