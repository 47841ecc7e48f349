"""Reads traces in Mooncake's format. docs/traces.md lists the fields."""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

from ucmd import _native
from ucmd.backends.memory import host_memory
from ucmd.ctl.simulate.conventions import (
    MOONCAKE_BLOCK_TOKENS,
    BlockLengths,
    Sessions,
    requests_of_conversation,
)
from ucmd.ctl.simulate.documents import Documents
from ucmd.ipc.text import format_size

_MAX_MILLISECONDS = 9 * 10**12  # The native clock has 63 bits of nanoseconds.
_MAX_REPLY_TOKENS = (1 << 32) - 1
# The memory that a replay takes, with its tables as they double.
_BYTES_PER_BLOCK, _BYTES_PER_UNIQUE_BLOCK, _BYTES_PER_REQUEST = 16, 256, 160


class Trace:
    """Gathers the requests of one file or of several."""

    def __init__(self, use_sizes: bool) -> None:
        self.native = _native.Trace()
        # By `block_bytes`: each group's window and shards. Empty unless the trace gives sizes.
        self.groups: dict[int, list[tuple[int, list[int]]]] = {}
        self._use_sizes = use_sizes
        self._block_tokens = self._conversations = 0
        self._lacks_sizes = False
        self._lengths, self._sessions = BlockLengths(), Sessions()
        room = host_memory.cgroup_room_bytes()
        self._memory = min(host_memory.available_bytes(), 1 << 62 if room is None else room)

    @property
    def block_tokens(self) -> int:
        return self._block_tokens or self._lengths.likeliest()

    def read(self, file: IO[bytes], name: str) -> None:
        documents = Documents(file, name)
        try:
            for document in documents:
                for request in self._requests_in(document):
                    self._add(request)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{documents.place}: {error}") from None

    def finish(self, name: str) -> None:
        if not self.native.requested_blocks:
            raise ValueError(f"{name} has no request for any block")
        if self._conversations:  # Each is listed whole, and they all run side by side.
            self.native.sort_by_time()

    def _requests_in(self, document: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if "hash_ids" in document or not isinstance(document.get("requests"), list):
            yield document
        else:
            self._conversations += 1
            yield from requests_of_conversation(document, self._conversations)

    def _add(self, request: dict[str, Any]) -> None:
        if not isinstance(request.get("hash_ids"), list):
            raise ValueError("it needs hash_ids, a list of integers")
        blocks = len(request["hash_ids"])
        self._block_tokens = _count(request, "block_tokens", 1 << 20) or self._block_tokens
        decoded = _count(request, "decoded_blocks", blocks)
        decoded_tokens = decoded * (self._block_tokens or MOONCAKE_BLOCK_TOKENS)
        reply = _reply_tokens(request) or min(decoded_tokens, _MAX_REPLY_TOKENS)
        self._lengths.add(request.get("input_length"), blocks - decoded)
        delay = _milliseconds(request, "delay") if "session_id" in request else 0
        hash_ids, when = self._sessions.whole(request, _milliseconds(request, "timestamp"), delay)
        if len(hash_ids) > _native.MAX_LOOKUP_KEYS:
            raise ValueError(f"it has more than the limit of {_native.MAX_LOOKUP_KEYS:,} hash_ids")
        self.native.add(
            min(when, _MAX_MILLISECONDS),
            _task(request),
            self._size_of(request),
            decoded,
            hash_ids,
            reply,
            _count(request, "engine_blocks", len(hash_ids)),
            _count(request, "computed_blocks", len(hash_ids)),
        )
        self._check_memory()

    def _size_of(self, request: dict[str, Any]) -> int:
        size = _count(request, "block_bytes", (1 << 32) - 1) if self._use_sizes else 0
        self._lacks_sizes |= not size
        if size and size not in self.groups:
            self.groups[size] = _groups(request.get("groups") or [[0, [size]]])
        if self._lacks_sizes and self.groups:
            raise ValueError("block_bytes must be on every line or on none")
        return size

    def _check_memory(self) -> None:
        native = self.native
        needed = (
            _BYTES_PER_BLOCK * native.requested_blocks
            + _BYTES_PER_UNIQUE_BLOCK * native.unique_blocks
            + _BYTES_PER_REQUEST * native.requests
        )
        if needed > self._memory:
            raise ValueError(
                f"a replay up to here would take all {format_size(self._memory)} of free memory; "
                "give a shorter part of the trace"
            )


def _groups(value: Any) -> list[tuple[int, list[int]]]:
    with contextlib.suppress(TypeError, ValueError):
        groups = [(window, list(shards)) for window, shards in value]
        numbers = [each for window, shards in groups for each in (window, *shards)]
        if (
            all(type(each) is int and 0 <= each < 1 << 32 for each in numbers)
            and all(any(shards) for _, shards in groups)
            and len(groups) <= _native.MAX_GROUPS
        ):
            return groups
    raise ValueError("groups must be a list of [window, [bytes in each shard]]")


def _count(request: dict[str, Any], field: str, most: int) -> int:
    value = request.get(field)
    if value is None:
        return 0
    if type(value) not in (int, float) or not 0 <= value <= most or value % 1:
        raise ValueError(f"{field} must be an integer from 0 to {most:,}, not {value!r:.40}")
    return int(value)


def _milliseconds(request: dict[str, Any], field: str) -> float:
    value: Any = request.get(field) or 0
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)
    if type(value) not in (int, float) or not 0 <= value <= _MAX_MILLISECONDS:
        raise ValueError(f"{field} must be a number of milliseconds, not {value!r:.40}")
    return float(value)


def _reply_tokens(request: dict[str, Any]) -> int:
    """It is only a hint, so a value that is no length counts as unknown."""
    try:
        return int(min(max(float(request.get("output_length", 0)), 0), _MAX_REPLY_TOKENS))
    except (TypeError, ValueError, OverflowError):
        return 0


def _task(request: dict[str, Any]) -> bytes:
    value = request.get("task")
    if not isinstance(value, str | None):
        raise ValueError(f"task must be a string, not {value!r:.40}")
    return (value or "").encode(errors="backslashreplace")
