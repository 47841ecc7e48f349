"""S3, and what speaks it. A request is dear, so an object holds many blocks of one prompt."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from obstore.exceptions import BaseError
from obstore.store import S3Store

from ucmd.backends.compression import scatter
from ucmd.backends.entry import Entry, Stamp
from ucmd.backends.shared.record_format import HEADER_BYTES, seal
from ucmd.backends.shared.records import DAMAGED, MISSING, Found, Pages, RecordStore, is_doomed
from ucmd.backends.shared.s3_finder import Finder, Object
from ucmd.backends.shared.s3_object import ObjectName, chains_of, make_index, new_lows
from ucmd.backends.shared.url import StoreUrl, options_of

_REQUESTS = 32  # At once.
_PURGE_NAMES = 250


def open_bucket(url: str) -> S3Store:
    parts = urlsplit(url)
    config: Any = options_of(url)
    if parts.username:
        config["access_key_id"] = unquote(parts.username)
        config["secret_access_key"] = unquote(parts.password or "")
    endpoints = [value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT")]
    plain = any(each.startswith("http://") for each in (config.get("endpoint", ""), *endpoints))
    return S3Store(
        parts.netloc.rpartition("@")[2],
        prefix=f"{unquote(parts.path).rstrip('/')}/ucmd-1".lstrip("/"),
        # Each record has a checksum, and signing its bytes would cost more than sending them.
        config={"unsigned_payload": True, **config},
        client_options={"allow_http": plain},
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=5)},
    )


def _split_by_stamp(chain: list[Entry]) -> list[list[Entry]]:
    """So that an object's first record is its oldest, and has the salt of all."""
    parts: list[list[Entry]] = []
    for entry in chain:
        first = parts[-1][0].stamp if parts else None
        if not first or entry.stamp.salt != first.salt or entry.stamp.is_before(first.stored_at):
            parts.append([])
        parts[-1].append(entry)
    return parts


class S3Records(RecordStore):
    def __init__(self, url: StoreUrl) -> None:
        self._bucket, self._compress = open_bucket(url.url), url.compress
        # Apart, so that a lookup or a read never queues behind writing.
        self._readers, self._writers = ThreadPoolExecutor(_REQUESTS), ThreadPoolExecutor(_REQUESTS)
        self._finder = Finder(self._bucket, self._readers)

    def check(self) -> None:
        self._bucket.list("ping").collect()

    def exists(
        self, entries: Sequence[Entry], before: Sequence[bytes], leading: bool = False
    ) -> list[bool]:
        runs: dict[tuple[bytes, int], list[Entry]] = {}
        for entry in entries:
            runs.setdefault((entry.space, entry.group), []).append(entry)
        self._finder.find(list(runs.values()), before, leading)
        return [bool(self._finder.place_of(entry)) for entry in entries]

    def touch(self, entries: Sequence[Entry]) -> None:
        """An object goes by its age, however it is used."""

    def read(self, entries: Sequence[Entry], pages: Pages) -> list[Found]:
        results, spans = [Found(MISSING)] * len(entries), self._spans(entries)

        def read_object(found: Object) -> None:
            start = min(span.start for span in spans[found].values())
            end = max(span.stop for span in spans[found].values())
            try:
                data = memoryview(self._bucket.get_range(found.name.path(), start=start, end=end))
            except FileNotFoundError:
                found.gone = True
                return
            for at, span in spans[found].items():
                header = memoryview(bytearray(HEADER_BYTES))
                size = scatter(data[span.start - start : span.stop - start], [header, *pages[at]])
                results[at] = (
                    Found.check(entries[at], header, pages[at], size) if size else Found(DAMAGED)
                )
            if any(results[at].size == DAMAGED for at in spans[found]):
                with contextlib.suppress(BaseError, OSError):  # A read-only store is still of use.
                    self._remove(found)

        list(self._readers.map(read_object, spans))
        return results

    def write(self, entries: Sequence[Entry], pages: Pages) -> list[int]:
        self._finder.find(chains_of(entries), (), leading=True)
        records = {
            entry: seal(entry, own, self._compress)
            for entry, own in zip(entries, pages, strict=True)
            if not self._finder.place_of(entry)
        }
        sizes = {entry: sum(map(len, buffers)) for entry, buffers in records.items()}

        def put(chain: list[Entry]) -> tuple[ObjectName, bytes]:
            name, index = make_index(chain, [sizes[entry] for entry in chain])
            parts = [*(buffer for entry in chain for buffer in records[entry]), memoryview(index)]
            self._bucket.put(name.path(), np.concatenate(parts).data, use_multipart=False)
            return name, index

        chains = [part for chain in chains_of(records) for part in _split_by_stamp(chain)]
        objects = list(self._writers.map(put, chains))
        links = [
            name.path(block)
            for chain, (name, _) in zip(chains, objects, strict=True)
            for block in new_lows(entry.block for entry in chain)[1:]
        ]
        list(self._writers.map(lambda path: self._bucket.put(path, b""), links))
        for name, index in objects:
            self._finder.remember(name, index)
        return [sizes.get(entry, 0) for entry in entries]

    def delete(self, entries: Sequence[Entry]) -> None:
        """The other blocks of their objects go too."""
        list(self._writers.map(self._remove, self._spans(entries)))

    def purge(self, digest: bytes) -> Iterator[int]:
        try:
            for ours in self._listing(digest.hex()):
                self._bucket.delete(list(ours))
                yield sum(name.records for path, name in ours.items() if path == name.path())
        finally:
            self._finder.forget()

    def sweep(self, doomed: Callable[[Stamp], bool]) -> Iterator[int]:
        """An object is judged by its first record. Its links go in a second pass."""

        def is_to_go(name: ObjectName) -> bool:
            try:
                head = self._bucket.get_range(name.path(), start=0, length=HEADER_BYTES)
            except FileNotFoundError:
                return False
            return is_doomed(bytes(head), doomed)

        gone: set[ObjectName] = set()
        try:
            for page in self._listing():
                objects = [name for path, name in page.items() if path == name.path()]
                chosen = list(itertools.compress(objects, self._writers.map(is_to_go, objects)))
                self._bucket.delete([name.path() for name in chosen])
                gone.update(chosen)
                yield sum(name.records for name in chosen)
            for page in self._listing() if gone else ():
                self._bucket.delete([path for path, name in page.items() if name in gone])
                yield 0
        finally:
            if gone:
                self._finder.forget()

    def _listing(self, prefix: str | None = None) -> Iterator[dict[str, ObjectName]]:
        """The objects and their links, by path, a page at a time."""
        for page in self._bucket.list(prefix, chunk_size=_PURGE_NAMES):
            names = {each["path"]: ObjectName.parse(each["path"]) for each in page}
            yield {path: name for path, name in names.items() if name}

    def _spans(self, entries: Sequence[Entry]) -> dict[Object, dict[int, range]]:
        """Where each object has which of the entries."""
        if not all(map(self._finder.place_of, entries)):
            self.exists(entries, ())
        spans: dict[Object, dict[int, range]] = {}
        for at, entry in enumerate(entries):
            if place := self._finder.place_of(entry):
                spans.setdefault(place.object, {})[at] = place.span
        return spans

    def _remove(self, found: Object) -> None:
        """A link to it goes when it is next followed."""
        found.gone = True
        self._bucket.delete(found.name.path())
