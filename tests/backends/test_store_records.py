"""A shared store's records, and a directory that other hosts write to."""

import os
import struct

import pytest

from support.engine import prompt
from support.stores import Directory
from ucmd.backends.entry import Entry, Stamp
from ucmd.backends.shared import SharedStore
from ucmd.backends.shared.directory import DirectoryStore
from ucmd.backends.shared.record_format import seal, unseal
from ucmd.backends.shared.records import DAMAGED, MISSING, NamedRecords, open_records
from ucmd.backends.shared.url import StoreUrl

DATA = memoryview(bytes(range(100)))


def entries_of(space, count):
    return [Entry(space * 16, key, bytes(16), 0, 0, len(DATA)) for key in prompt(1, count)]


@pytest.fixture
def store(directory, cleanups):
    cleanups.callback(os.umask, os.umask(0o022))  # Opening it sets the umask.
    return Directory(directory).start()


def test_the_checksum_covers_the_time_the_salt_and_the_key():
    (entry,) = entries_of(b"a", 1)
    header, _ = seal(entry._replace(stamp=Stamp(7, 9)), [DATA], False)
    assert struct.unpack_from("<H2xQQ", header, 8) == (2, 7, 9)
    assert unseal(entry, header, [DATA], 164)
    for at in range(len(header)):
        changed = bytearray(header)
        changed[at] ^= 3
        assert not unseal(entry, memoryview(changed), [DATA], 164)
    for field in ("space", "block"):
        assert not unseal(entry._replace(**{field: b"z" * 16}), header, [DATA], 164)


def test_each_entry_has_an_outcome_of_its_own(store):
    records, entries = open_records(StoreUrl.parse(store.url)), entries_of(b"a", 4)
    assert records.write(entries[:1], [[DATA]]) == [164]
    assert records.write(entries[:3], [[DATA]] * 3) == [0, 164, 164]
    next(file for file in store.files() if entries[1].block.hex() in file.name).write_text("bad")
    pages = [[memoryview(bytearray(len(DATA)))] for _ in entries]
    assert [each.size for each in records.read(entries, pages)] == [164, DAMAGED, 164, MISSING]
    assert pages[2] == [DATA]
    assert records.exists(entries, []) == [True, False, True, False]


def test_a_purge_takes_one_namespace_with_its_drafts(store):
    records = open_records(StoreUrl.parse(store.url))
    records.write(entries_of(b"a", 3), [[DATA]] * 3)
    record = store.files()[0]
    record.with_name(f"{record.name}.0123456789abcdef").write_bytes(DATA)
    record.with_name("notes.txt").touch()
    records.write(entries_of(b"b", 2), [[DATA]] * 2)
    assert records.can_purge
    assert sum(records.purge(b"a" * 16)) == 4
    assert sorted(file.name[:8] for file in store.files()) == ["notes.tx", "ucmd1-62", "ucmd1-62"]


def test_listing_is_optional():
    class Unlisted(SharedStore):
        __init__ = contains = put = get = delete = lambda *arguments: None

    assert not NamedRecords(Unlisted("unlisted://"), False).can_purge


def test_a_name_that_nfs_remembers_as_missing_is_seen_once_it_is_written(store, monkeypatch):
    """This stands in for NFS's client, which forgets a missing name when its folder is opened."""
    missing = set()

    class Nfs:
        def __getattr__(self, name):
            return getattr(os, name)

        def look_up(self, path):
            for part in (os.path.dirname(path), str(path)):
                if part in missing or not os.path.exists(part):
                    missing.add(part)
                    raise FileNotFoundError(2, "No such file or directory")

        def utime(self, path):
            self.look_up(path)
            os.utime(path)

        def open(self, path, flags):
            self.look_up(path)
            missing.difference_update([n for n in missing if os.path.dirname(n) == str(path)])
            return os.open(path, flags)

    writer, reader = DirectoryStore(store.url), DirectoryStore(store.url)
    writer.put([("older", [DATA])])
    bucket = store.files()[0].parent
    names = (f"name-{number}" for number in range(100_000))
    names = ["in-a-new-folder", next(n for n in names if writer._path(n) == f"{bucket}/{n}")]
    monkeypatch.setattr("ucmd.backends.shared.directory.os", Nfs())
    assert reader.contains(names) == [False, False]
    writer.put([(name, [DATA]) for name in names])
    assert reader.contains(names) == [True, True]


@pytest.mark.parametrize(
    ("url", "fix"),
    [("redis://host?expire=0", "whole number of seconds"), ("s3://host:9000/kv", "endpoint=")],
)
def test_a_bad_url_is_refused_with_the_fix(url, fix):
    with pytest.raises(ValueError, match=fix):
        StoreUrl.parse(url)
