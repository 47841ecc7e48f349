"""A shared store's jobs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from ucmd.backends.entry import Entry, Stamp
from ucmd.backends.shared.families import Families, Member, member_of
from ucmd.backends.shared.records import open_records
from ucmd.backends.shared.url import StoreUrl
from ucmd.ipc.client.keys import KEY_BYTES
from ucmd.worker.job import Fatal, Outcome, unpack_places


@contextlib.contextmanager
def _fatal() -> Iterator[None]:
    """A store that cannot be read is opened afresh. It may also still be writing to our pages."""
    try:
        yield
    except Exception as error:
        raise Fatal from error


class StoreWorker:
    def __init__(self, arena: memoryview, size: int, url: dict[str, Any]) -> None:
        self._arena = arena
        self._store = open_records(StoreUrl(**url))
        self._store.check()
        self._families = Families(self._store)
        store, registers = self._store, self._store.register(arena[:size])
        self.abilities = store.can_purge, store.can_sweep, registers

    def check(self) -> None:
        with _fatal():
            self._store.check()

    def exists(
        self, entries: bytes, before: bytes, leading: bool, specs: list[bytes], **_: object
    ) -> tuple[list[int], list[int], bytes, list[bytes]]:
        """Returns also the specs of the other namespaces of the family."""
        keys = [before[at : at + KEY_BYTES] for at in range(0, len(before), KEY_BYTES)]
        groups = itertools.groupby(Entry.unpack_all(entries), attrgetter("group"))
        with _fatal():
            siblings = self._join_families(specs)
            found = [self._find(list(group), siblings, keys, leading) for _, group in groups]
        return list(itertools.chain(*found)), [], b"", [each.packed for each in siblings]

    def touch(self, entries: bytes, **_: object) -> Outcome:
        with _fatal():
            self._store.touch(Entry.unpack_all(entries))
        return [], []

    def read(
        self, entries: bytes, places: bytes, cutoff: int, **_: object
    ) -> tuple[list[int], list[int], bytes]:
        """Returns the stamps too."""
        wanted = Entry.unpack_all(entries)
        with _fatal():
            found = self._store.read(wanted, self._pages(places))
        pairs = zip(wanted, found, strict=True)
        if old := [entry for entry, (size, stamp) in pairs if size > 0 and stamp.is_before(cutoff)]:
            with contextlib.suppress(Exception):  # A read-only store is still of use.
                self._store.delete(old)  # Or it could not be stored again.
        return [each.size for each in found], [], b"".join(each.stamp.pack() for each in found)

    def write(
        self,
        entries: bytes,
        places: bytes,
        stamps: bytes,
        leading: bool,
        specs: list[bytes],
        **_: object,
    ) -> Outcome:
        pairs = zip(Entry.unpack_all(entries), Stamp.unpack_all(stamps), strict=True)
        stamped = [entry._replace(stamp=stamp) for entry, stamp in pairs]
        try:
            self._join_families(specs)
            sizes = self._store.write(stamped, self._pages(places))
        except Exception:
            self.check()  # A store that is only full can still be read.
            raise
        if leading:
            self._store.delete_orphans(list(itertools.compress(Entry.unpack_all(entries), sizes)))
        return sizes, []

    def delete(self, entries: bytes) -> None:
        self._store.delete(Entry.unpack_all(entries))

    def purge(self, digest: bytes) -> Iterator[int]:
        """A family's digest stands for all its namespaces, even those that this host never saw."""
        for member in self._families.take_members(digest):
            yield from self._store.purge(member.spec.digest)
        yield from self._store.purge(digest)

    def sweep(self, salts: list[int], cutoff: int) -> Iterator[int]:
        """As csrc/cache/retention.h does, it takes a record of unknown salt for one of these."""
        return self._store.sweep(
            lambda stamp: stamp.salt in salts or stamp.is_before(max(cutoff, bool(salts)))
        )

    def _join_families(self, specs: list[bytes]) -> list[Member]:
        members = filter(None, map(member_of, specs))
        return [sibling for member in members for sibling in self._families.join(member)]

    def _find(
        self, own: list[Entry], siblings: list[Member], before: list[bytes], leading: bool
    ) -> list[int]:
        """Gives each entry 1 if its block is there, or 2 and on if it is there as a sibling's."""
        if not siblings:
            return list(map(int, self._store.exists(own, before, leading)))
        blocks = list({entry.block: entry for entry in own}.values())
        sizes = {entry.shard: entry.size for entry in own}
        splits = [(own[0].space, sizes)]
        for sibling in siblings:
            shards = enumerate(sibling.spec.shard_bytes(own[0].group))
            splits.append((sibling.spec.digest, {shard: size for shard, size in shards if size}))
        sources: dict[bytes, int] = {}
        asked_from: dict[int, int] = {}
        # A prompt may change hands many times, and a store may stop answering at each gap.
        for number, (space, sizes) in itertools.cycle(enumerate(splits, 1)):
            gap = next((at for at, each in enumerate(blocks) if each.block not in sources), None)
            if gap is None or (number in asked_from and (asked_from[number] == gap or not leading)):
                break
            asked_from[number] = gap
            lead = [*before, *(each.block for each in blocks[:gap])]
            for block in self._whole_blocks(blocks[gap:], space, sizes, lead, leading):
                sources.setdefault(block, number)
        return [sources.get(entry.block, 0) for entry in own]

    def _whole_blocks(
        self,
        blocks: Sequence[Entry],
        space: bytes,
        sizes: dict[int, int],
        before: list[bytes],
        leading: bool,
    ) -> set[bytes]:
        entries = [
            block._replace(space=space, shard=shard, size=size)
            for block in blocks
            for shard, size in sizes.items()
        ]
        answers = zip(entries, self._store.exists(entries, before, leading), strict=True)
        return {each.block for each in blocks} - {each.block for each, had in answers if not had}

    def _pages(self, places: bytes) -> list[list[memoryview]]:
        return [place.pages for place in unpack_places(self._arena, places)]
