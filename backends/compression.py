"""Lossless compression of KV bytes. This is a stored format: see docs/architecture.md.

In 16-bit floats only the byte with the sign and the exponent is predictable, so the even and the
odd bytes are compressed apart. numpy is imported at first use, for it would add a quarter to the
start of every daemon.
"""

import struct
from collections.abc import Sequence

import zstandard

_LENGTHS = struct.Struct("<II")
# KV has few repeats, and looking for them is most of the time. This leaves the entropy coder.
_SETTINGS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7, window_log=17
)


def compress(buffers: Sequence[memoryview]) -> bytes:
    import numpy as np

    raw = np.frombuffer(buffers[0] if len(buffers) == 1 else b"".join(buffers), np.uint8)
    compressor = zstandard.ZstdCompressor(compression_params=_SETTINGS)
    even, odd = (compressor.compress(np.ascontiguousarray(raw[at::2]).data) for at in (0, 1))
    return b"".join((_LENGTHS.pack(len(even), len(odd)), even, odd))


def expand(packed: memoryview, buffers: Sequence[memoryview]) -> bool:
    """Fills the buffers, or returns False if `packed` is damaged. It may end in padding."""
    import numpy as np

    whole, size = len(buffers) == 1, sum(map(len, buffers))
    raw = np.frombuffer(buffers[0], np.uint8) if whole else np.empty(size, np.uint8)
    decompressor, start = zstandard.ZstdDecompressor(), _LENGTHS.size
    try:
        for at, length in enumerate(_LENGTHS.unpack_from(packed)):
            frame, start = packed[start : start + length], start + length
            if zstandard.frame_content_size(frame) != len(raw[at::2]):
                return False
            raw[at::2] = np.frombuffer(decompressor.decompress(frame), np.uint8)
    except (zstandard.ZstdError, struct.error):
        return False
    if not whole:
        scatter(raw.data, buffers)
    return True


def scatter(data: bytes | memoryview, buffers: Sequence[memoryview]) -> int:
    """Copies as much of `data` as fits into the buffers, without the GIL. Returns its length."""
    import numpy as np

    rest = np.frombuffer(data, np.uint8)
    for buffer in buffers:
        part, rest = rest[: len(buffer)], rest[len(buffer) :]
        np.frombuffer(buffer, np.uint8)[: len(part)] = part
    return len(data)
