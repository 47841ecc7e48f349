"""The blocks that an engine can describe, and what its routers have been told of each."""

import heapq
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgpack

from ucmd import _native
from ucmd.engine_shims.common.events.descriptions import HASHES, Fields, cut, join

_MOST_BYTES = 256 << 20
_BYTES_BESIDE_A_DESCRIPTION = 300
_MOST_UNSENT = 1 << 14
_ABSENT_SECONDS = 600  # A block that is nowhere is kept this long, in case its save is slow.


class Chain(NamedTuple):
    """A request's whole blocks, from its first."""

    keys: Sequence[bytes]
    event: Fields
    is_plain: bool  # It has no salt, adapter or media, so its tokens alone say what it is.


class Changes(NamedTuple):
    """By medium. The removals come first."""

    removed: dict[str, list[object]]
    stored: dict[str, list[Fields]]


@dataclass(slots=True)
class _Block:
    serial: int  # A parent's is lower.
    description: bytes
    is_plain: bool
    used_at: float = field(default_factory=time.monotonic)
    is_own: bool = False  # A request of this engine has had it.
    told: int = 0  # The tiers that routers know of, a bit for each.
    left: int = 0  # Those that it has left since its last round.
    repeats: bool = False  # Whether routers are to hear all of it again.


class View:
    def __init__(self, mediums: Mapping[int, str]) -> None:
        """`mediums` is the engine's name for each tier."""
        self._names = [{mediums[t] for t in mediums if t & tiers} for tiers in range(4)]
        self._blocks: dict[bytes, _Block] = {}
        self._serials = itertools.count()
        self._bytes = 0
        self._unsure: deque[bytes] = deque()
        self._round: deque[bytes] = deque()
        self._unsent: deque[bytes] = deque(maxlen=_MOST_UNSENT)

    def add(self, chain: Chain) -> None:
        now = time.monotonic()
        for position, key in enumerate(map(_native.hash_of_key, chain.keys)):
            if (block := self._blocks.get(key)) is None:
                fields = cut(chain.event, len(chain.keys), position)
                block = self._learn(key, msgpack.packb(fields), chain.is_plain)
            block.used_at, block.is_own = now, True

    def add_from_peer(self, described: bytes) -> None:
        unpacker = msgpack.Unpacker()
        unpacker.feed(described)
        for key, description in unpacker:
            if key not in self._blocks:
                self._learn(key, description, True)

    def take_for_peers(self, most_bytes: int) -> bytes:
        described = bytearray()
        while self._unsent and len(described) + len(self._unsent[0]) <= most_bytes:
            described += self._unsent.popleft()
        if self._unsent and not described:
            self._unsent.popleft()  # It will never fit.
        return bytes(described)

    def doubt(self, keys: Iterable[bytes]) -> None:
        known = {key for key in keys if key in self._blocks}
        self._unsure += sorted(known, key=lambda key: self._blocks[key].serial)
        if len(self._unsure) > 2 * len(self._blocks):
            self.doubt_all()

    def doubt_all(self, repeat: bool = False) -> None:
        self._unsure = deque(self._blocks)
        for block in self._blocks.values() if repeat else ():
            block.repeats = True

    def is_busy(self) -> bool:
        return bool(self._unsure or self._unsent)

    def take_unsure(self, most: int) -> list[bytes]:
        return [self._unsure.popleft() for _ in range(min(most, len(self._unsure)))]

    def begin_round(self) -> None:
        """Routers and peers hear of every block again, in case they have missed something."""
        self._round = self._round or deque(self._blocks)

    def advance_round(self, blocks: int) -> None:
        oldest = time.monotonic() - _ABSENT_SECONDS
        for _ in range(min(blocks, len(self._round))):
            if (block := self._blocks.get(key := self._round.popleft())) is None:
                continue
            if block.told or block.left:
                block.repeats = True
                self._unsure.append(key)
            elif block.used_at < oldest:
                self._forget(key)

    def update(self, found: Iterable[tuple[bytes, int]]) -> Changes:
        """Takes the tiers that each of these blocks is in."""
        removed: dict[str, list[object]] = defaultdict(list)
        stored: dict[str, list[Fields]] = defaultdict(list)
        for key, tiers in found:
            block = self._blocks.get(key)
            if block is None or (tiers == block.told and not block.repeats):
                continue
            before, now = self._names[block.told], self._names[tiers]
            gone, come = before - now, now - before
            if block.repeats:  # Some routers count stores, so each repeat follows a removal.
                gone, come, block.left = self._names[block.told | block.left], now, 0
            for medium in gone:
                removed[medium] += msgpack.unpackb(block.description)[HASHES]
            for medium in come:
                stored[medium].append(msgpack.unpackb(block.description))
            if tiers and block.is_plain and (block.repeats or (block.is_own and not block.told)):
                self._unsent.append(msgpack.packb((key, block.description)))
            block.left |= block.told & ~tiers
            block.told, block.repeats = tiers, False
        if self._bytes > _MOST_BYTES:
            self._trim(removed, stored)
        return Changes(removed, {medium: list(join(each)) for medium, each in stored.items()})

    def _learn(self, key: bytes, description: bytes, is_plain: bool) -> _Block:
        block = self._blocks[key] = _Block(next(self._serials), description, is_plain)
        self._bytes += len(description) + _BYTES_BESIDE_A_DESCRIPTION
        self._unsure.append(key)
        return block

    def _forget(self, key: bytes) -> None:
        self._bytes -= len(self._blocks.pop(key).description) + _BYTES_BESIDE_A_DESCRIPTION

    def _trim(self, removed: dict[str, list[object]], stored: dict[str, list[Fields]]) -> None:
        """Routers could never hear that a forgotten block has gone, so they hear it now."""

        def worth(key: bytes) -> tuple[bool, float, int]:
            block = self._blocks[key]
            return block.told > 0, block.used_at, -block.serial

        forgotten = set()
        for key in heapq.nsmallest(len(self._blocks) // 8 + 1, self._blocks, key=worth):
            block = self._blocks[key]
            for medium in self._names[block.told]:
                hashes = msgpack.unpackb(block.description)[HASHES]
                removed[medium] += hashes
                forgotten.add(hashes[0])
            self._forget(key)
        for blocks in stored.values():
            blocks[:] = [each for each in blocks if each[HASHES][0] not in forgotten]
