"""Chained block hashes."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, overload

KEY_BYTES = 16
_SCHEME = b"ucmd block hashes 1"


class _SaltedKey(bytes):
    """So that `purge --salt` also finds keys that were stored from a plain list."""

    salt_digest: int


class BlockHashes(Sequence[bytes]):
    """The keys of consecutive blocks. A slice remembers the key before it, as `parent`."""

    __slots__ = ("_packed", "parent", "salt_digest")

    def __init__(self, packed: bytes, parent: bytes | None = None, salt_digest: int = 0) -> None:
        self._packed = packed
        self.parent = parent
        self.salt_digest = salt_digest

    def __len__(self) -> int:
        return len(self._packed) // KEY_BYTES

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | Sequence[bytes]:
        chosen = range(len(self))[index]
        if isinstance(chosen, int):
            return self._key_at(chosen * KEY_BYTES)
        if chosen.step != 1:
            return [self[position] for position in chosen]
        packed = self._packed[chosen.start * KEY_BYTES : chosen.stop * KEY_BYTES]
        return BlockHashes(
            packed, self[chosen.start - 1] if chosen.start else self.parent, self.salt_digest
        )

    def __iter__(self) -> Iterator[bytes]:
        return map(self._key_at, range(0, len(self._packed), KEY_BYTES))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Iterable[bytes]) -> list[bytes]:
        return [*self, *other]

    def __radd__(self, other: Iterable[bytes]) -> list[bytes]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"<BlockHashes of {len(self)} blocks>"

    def _key_at(self, offset: int) -> bytes:
        key = self._packed[offset : offset + KEY_BYTES]
        if self.salt_digest:
            key = _SaltedKey(key)
            key.salt_digest = self.salt_digest
        return key


def block_hashes(token_ids: Any, block_tokens: int, salt: str | bytes | None = None) -> BlockHashes:
    """One key for each full block of `token_ids`, covering every token up to the block's end.

    `token_ids` is a sequence, array or tensor of integers. Keys are the same in every process.
    Requests with different salts share no key.
    """
    if operator.index(block_tokens) < 1:
        raise ValueError(f"block_tokens must be at least 1, not {block_tokens}")
    tokens = _as_int64_bytes(token_ids)
    digest = sha256(_field(b"V", _SCHEME) + _salt_field(salt)).digest()
    block_bytes = 8 * int(block_tokens)
    parent_header, tokens_header = _header(b"P", len(digest)), _header(b"T", block_bytes)
    keys = []
    for at in range(0, len(tokens) - block_bytes + 1, block_bytes):
        block = tokens[at : at + block_bytes]
        digest = sha256(parent_header + digest + tokens_header + block).digest()
        keys.append(digest[:KEY_BYTES])
    return BlockHashes(b"".join(keys), None, salt_digest(salt))


def salt_digest(salt: str | bytes | None) -> int:
    """All that the cache keeps of a salt. 0 is for none. This is a stored format."""
    if salt is None:
        return 0
    if not isinstance(salt, str | bytes):
        raise TypeError(f"salt must be str or bytes, not {type(salt).__name__}")
    text = salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt
    return int.from_bytes(sha256(b"ucmd salt 1" + text).digest()[:8], "little") or 1


def salt_digest_of(keys: Sequence[bytes], salt: str | bytes | None) -> int:
    """Of the salt that is given, or else of the one that the keys were made with."""
    if salt is not None or not len(keys):
        return salt_digest(salt)
    return getattr(keys if type(keys) is BlockHashes else keys[0], "salt_digest", 0)


def native_keys(keys: Sequence[bytes]) -> bytes | list[bytes]:
    """Keys in one of the two forms that the native core reads."""
    if type(keys) is BlockHashes:
        return keys._packed
    return keys if type(keys) is list else list(keys)


def _as_int64_bytes(token_ids: Any) -> bytes:
    import numpy as np  # The daemon imports this module, and has no use for numpy.

    tokens = np.asarray(token_ids.cpu() if hasattr(token_ids, "cpu") else token_ids)
    if tokens.ndim != 1:
        raise ValueError(f"token_ids must have one dimension, not the shape {tokens.shape}")
    if tokens.size and tokens.dtype.kind not in "iu":
        raise TypeError(f"token_ids must be integers of 64 bits at most, not {tokens.dtype}")
    return tokens.astype("<i8", copy=False).tobytes()


def _salt_field(salt: str | bytes | None) -> bytes:
    if salt is None:
        return b""
    if isinstance(salt, str):
        return _field(b"S", salt.encode(errors="surrogatepass"))
    if isinstance(salt, bytes):
        return _field(b"B", salt)
    raise TypeError(f"salt must be str or bytes, not {type(salt).__name__}")


def _header(kind: bytes, length: int) -> bytes:
    return kind + length.to_bytes(8, "little")


def _field(kind: bytes, value: bytes) -> bytes:
    return _header(kind, len(value)) + value
