"""An entry as a shared store holds it. This is a stored format: see docs/architecture.md."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from ucmd.backends.compression import compress, expand

FORMAT = 1
HEADER_BYTES = 64  # So that the payload starts on a cache line.
_MAGIC = b"ucmdrcrd"
_FIELDS = struct.Struct("<8sHH16s16sHHI4x")  # The checksum follows.


class Entry(NamedTuple):
    space: bytes
    block: bytes
    group: int
    shard: int
    size: int

    @property
    def name(self) -> str:
        """It has the format, so releases that differ in that share a store without meeting."""
        return f"ucmd{FORMAT}-{self.space.hex()}-{self.group}-{self.shard}-{self.block.hex()}"


def seal(entry: Entry, pages: Sequence[memoryview], try_compression: bool) -> list[memoryview]:
    if try_compression and len(packed := compress(pages)) < entry.size:
        return [memoryview(_header(entry, pages, compressed=True)), memoryview(packed)]
    return [memoryview(_header(entry, pages, compressed=False)), *pages]


def unseal(entry: Entry, header: memoryview, pages: Sequence[memoryview], size: int) -> bool:
    """Checks a record of `size` bytes that was read into the header and the pages.

    If it returns True, the pages hold the entry's bytes.
    """
    payload = size - HEADER_BYTES
    if not 0 < payload <= entry.size:
        return False
    compressed = payload < entry.size
    if compressed and not expand(memoryview(b"".join(pages))[:payload], pages):
        return False
    return header == _header(entry, pages, compressed)


def _header(entry: Entry, pages: Sequence[memoryview], compressed: bool) -> bytes:
    fields = _FIELDS.pack(_MAGIC, FORMAT, compressed, *entry)
    checksum = xxhash.xxh3_64(seed=xxhash.xxh3_64_intdigest(fields))
    for page in pages:
        checksum.update(page)
    return fields + checksum.intdigest().to_bytes(8, "little")
