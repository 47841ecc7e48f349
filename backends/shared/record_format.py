"""An entry as a shared store holds it. This is a stored format: see docs/architecture.md."""

import struct
from collections.abc import Sequence

import xxhash

from ucmd.backends.compression import compress, expand
from ucmd.backends.entry import Entry, Stamp

HEADER_BYTES = 64  # So that the payload starts on a cache line.
_MAGIC = b"ucmdrcrd"
_FIELDS = struct.Struct("<8sHH32sHHI4x")  # The checksum follows.
# Version 1 has the namespace and the block here. Version 2 has those only in its checksum.
_STAMP = struct.Struct("<QQ16x")
NAME_PREFIX = "ucmd1-"


def prefix_of(space: bytes) -> str:
    """Both versions have the same names, so one question finds either."""
    return f"{NAME_PREFIX}{space.hex()}-"


def name_of(entry: Entry) -> str:
    return f"{prefix_of(entry.space)}{entry.group}-{entry.shard}-{entry.block.hex()}"


def seal(entry: Entry, pages: Sequence[memoryview], try_compression: bool) -> list[memoryview]:
    stamp = _STAMP.pack(*entry.stamp)
    if try_compression and len(packed := compress(pages)) < entry.size:
        return [memoryview(_header(entry, pages, 2, True, stamp)), memoryview(packed)]
    return [memoryview(_header(entry, pages, 2, False, stamp)), *pages]


def unseal(entry: Entry, header: memoryview, pages: Sequence[memoryview], size: int) -> bool:
    """Checks a record of `size` bytes that was read into the header and the pages.

    If it returns True, the pages hold the entry's bytes.
    """
    payload = size - HEADER_BYTES
    _, version, _, stamp, *_ = _FIELDS.unpack_from(header)
    if version not in (1, 2) or not 0 < payload <= entry.size:
        return False
    compressed = payload < entry.size
    if compressed and not expand(memoryview(b"".join(pages))[:payload], pages):
        return False
    stamp = stamp if version == 2 else entry.space + entry.block
    return header == _header(entry, pages, version, compressed, stamp)


def stamp_of(header: bytes | memoryview) -> Stamp | None:
    """None for a format that only a later release could judge."""
    magic, version, _, stamp, *_ = _FIELDS.unpack_from(bytes(header).ljust(HEADER_BYTES, b"\0"))
    if magic == _MAGIC and version > 2:
        return None
    return Stamp(*_STAMP.unpack(stamp)) if (magic, version) == (_MAGIC, 2) else Stamp()


def _header(
    entry: Entry, pages: Sequence[memoryview], version: int, compressed: bool, stamp: bytes
) -> bytes:
    fields = _FIELDS.pack(_MAGIC, version, compressed, stamp, entry.group, entry.shard, entry.size)
    key = entry.space + entry.block if version == 2 else b""
    checksum = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(fields + key))
    for page in pages:
        checksum.update(page)
    return fields + checksum.intdigest().to_bytes(8, "little")
