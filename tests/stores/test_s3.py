"""How blocks are packed into objects and found again, against SeaweedFS."""

import itertools
import random
import tarfile
import tempfile
from pathlib import Path

import pytest

from support import stores
from support.engine import content, prompt
from ucmd.backends.entry import Entry
from ucmd.backends.shared import s3, s3_finder
from ucmd.backends.shared.records import DAMAGED, MISSING, open_records
from ucmd.backends.shared.s3_object import ObjectName
from ucmd.backends.shared.url import StoreUrl

SIZE = 1000
_spaces = itertools.count(1)


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory(prefix="ucmd-test-") as directory:
        server = stores.S3(directory)
        try:
            yield server.start()
        finally:
            server.kill()


@pytest.fixture
def requests(monkeypatch):
    """The calls to the client, each of which is one request here."""
    calls, open_bucket = [], s3.open_bucket

    class Counted:
        def __init__(self, url):
            self.bucket = open_bucket(url)

        def __getattr__(self, name):
            calls.append(name)
            return getattr(self.bucket, name)

    monkeypatch.setattr(s3, "open_bucket", Counted)
    return calls


class Host:
    """A new one remembers nothing."""

    def __init__(self, url, space):
        self.records, self.space = open_records(StoreUrl.parse(url)), space

    def entries(self, keys, positions, shards=1, group=0):
        return [
            Entry(self.space, keys[at], keys[at - 1] if at else bytes(16), group, shard, SIZE)
            for at in positions
            for shard in range(shards)
        ]

    def write(self, entries):
        return self.records.write(entries, [[memoryview(bytes_of(each))] for each in entries])

    def read(self, entries):
        memory = [memoryview(bytearray(SIZE)) for _ in entries]
        results = self.records.read(entries, [[each[:300], each[300:]] for each in memory])
        sizes = [each.size for each in results]
        for entry, size, found in zip(entries, sizes, memory, strict=True):
            assert size <= 0 or found == bytes_of(entry)
        return sizes

    def has(self, keys, start, stop, leading=True, **options):
        entries = self.entries(keys, range(start, stop), **options)
        found = self.records.exists(entries, list(keys[max(start - 128, 0) : start]), leading)
        assert all(size > 0 for size in self.read(list(itertools.compress(entries, found))))
        return found


def bytes_of(entry):
    return content([entry.block], SIZE + 64)[0, 8 * entry.group + entry.shard :][:SIZE].tobytes()


@pytest.fixture
def new_host(server):
    space = next(_spaces).to_bytes(16)
    return lambda options="": Host(server.url + options, space)


def paths(server, host):
    return [each["path"] for each in server.bucket.list(f"kv/ucmd-1/{host.space.hex()}").collect()]


def objects(server, host):
    found = ((path, ObjectName.parse(path[10:])) for path in paths(server, host))
    return {path: name for path, name in found if path.endswith(name.path())}


def branch(keys, at, seed, length):
    return [*keys[:at], *prompt(seed, length - at)]


def test_small_blocks_do_not_cost_a_request_each(requests, new_host):
    keys, writer = prompt(1, 1024), new_host()
    for start in range(0, 512, 128):
        assert all(writer.write(writer.entries(keys, range(start, start + 128))))
    assert len(requests) <= 32
    requests.clear()
    assert new_host().has(keys, 0, 1024) == [True] * 512 + [False] * 512
    assert len(requests) <= 26
    requests.clear()
    assert not any(new_host().has(prompt(2, 1024), 500, 1024))
    assert len(requests) <= 10


def test_a_prompt_of_many_objects_is_not_found_one_at_a_time(new_host, monkeypatch):
    keys, writer, rounds = prompt(1, 256), new_host(), []
    for start in range(0, 256, 4):
        writer.write(writer.entries(keys, range(start, start + 4)))
    listing = s3_finder.Finder._list
    monkeypatch.setattr(s3_finder.Finder, "_list", lambda *a: rounds.append(1) or listing(*a))
    assert all(new_host().has(keys, 0, 256))
    assert len(rounds) <= 8


def test_a_prompt_is_found_wherever_it_begins_diverges_or_was_cut(new_host):
    chance, keys = random.Random(0), prompt(1, 400)
    for start, stop in itertools.pairwise([0, 1, 7, 200, 201, 330, 400]):
        new_host().write(new_host().entries(keys, range(start, stop), shards=2))
    for seed in range(2, 22):
        start = chance.randrange(400)
        fork = chance.randint(start, 400)
        found = new_host().has(branch(keys, fork, seed, 410), start, 410, shards=2)
        assert found == [True] * 2 * (fork - start) + [False] * 2 * (410 - fork)


def test_an_object_holds_one_prompt_and_a_shared_head_is_written_once(server, new_host):
    first, host = prompt(1, 40), new_host()
    second, third = branch(first, 10, 2, 30), prompt(3, 7)
    job = host.entries(first, range(40)), host.entries(second, range(10, 30))
    job = itertools.zip_longest(*job, host.entries(third, range(7)))
    host.write([entry for row in job for entry in row if entry])
    assert sorted(name.records for name in objects(server, host).values()) == [7, 20, 40]
    fourth = branch(second, 20, 4, 25)
    written = new_host().write(host.entries(fourth, range(25)))
    assert list(map(bool, written)) == [False] * 20 + [True] * 5
    assert all(new_host().has(fourth, 0, 25))


@pytest.mark.parametrize("page_names", [1000, 20], ids=["small bucket", "large bucket"])
def test_the_sparse_blocks_of_a_windowed_group_are_found(
    requests, new_host, monkeypatch, page_names
):
    monkeypatch.setattr(s3_finder, "_PAGE_NAMES", page_names)
    keys, host = prompt(1, 300), new_host()
    kept = [3, *range(20, 70), 100, *range(150, 154), 299]
    host.write(host.entries(keys, kept, group=1))
    host.write(host.entries(prompt(2, 120), range(0, 120, 2), group=1))
    for start in (0, 50, 152):
        requests.clear()
        found = new_host().has(keys, start, 300, leading=False, group=1)
        assert found == [at in kept for at in range(start, 300)]
        assert len(requests) <= 25 or page_names == 20
    assert not any(new_host().has(keys, 0, 300, leading=False, group=0))


def test_what_others_add_or_delete_is_soon_seen(server, new_host, monkeypatch):
    keys, writer, reader, idler = prompt(1, 20), new_host(), new_host(), new_host()
    entries = writer.entries(keys, range(20))
    assert not any(reader.has(keys, 0, 20))
    writer.write(entries)
    assert all(reader.has(keys, 0, 20))
    assert all(idler.has(keys, 0, 20))
    server.bucket.delete(list(objects(server, writer)))
    assert reader.read(entries) == [MISSING] * 20
    monkeypatch.setattr(s3_finder, "_TRUST_SECONDS", 0)
    assert not any(idler.records.exists(entries, []))
    assert all(writer.write(entries))
    assert all(reader.has(keys, 5, 20))


def test_its_memory_is_bounded(new_host, monkeypatch):
    monkeypatch.setattr(s3_finder, "_MAX_PLACES", 50)
    host = new_host()
    for seed in range(4):
        host.write(host.entries(prompt(seed, 20), range(20)))
    assert len(host.records._finder._places) == 50
    assert all(host.read(host.entries(prompt(0, 20), range(20))))


@pytest.mark.parametrize("damage", ["record", "index", "cut short"])
def test_a_damaged_object_is_a_miss_and_can_be_written_again(server, new_host, damage):
    keys, host = prompt(1, 8), new_host()
    entries = host.entries(keys, range(8))
    host.write(entries)
    (path,) = objects(server, host)
    data = bytearray(server.bucket.get(path).bytes())
    data[5 * (SIZE + 64) + 100 if damage == "record" else -1] ^= 1
    server.bucket.put(path, bytes(data[:100] if damage == "cut short" else data))
    sizes = new_host().read(entries)
    whole = [SIZE + 64]
    assert sizes == (whole * 5 + [DAMAGED] + whole * 2 if damage == "record" else [MISSING] * 8)
    assert not objects(server, host)
    assert all(new_host().write(entries))
    assert all(new_host().has(keys, 0, 8))


def test_compressed_records_are_read_by_any_host(server, new_host):
    host, zeros = new_host("&compress=yes"), memoryview(bytes(SIZE))
    entries = host.entries(prompt(1, 3), range(3))
    sizes = host.records.write(entries, [[zeros], [memoryview(bytes_of(entries[1]))], [zeros]])
    assert sizes[0] < SIZE / 4
    memory = [memoryview(bytearray(b"x" * SIZE)) for _ in entries]
    assert [f.size for f in new_host().records.read(entries, [[each] for each in memory])] == sizes
    assert memory == [zeros, bytes_of(entries[1]), zeros]


def test_a_purge_leaves_nothing_of_its_namespace_and_takes_nothing_else(server, new_host):
    keys, host, other = prompt(1, 200), new_host(), Host(server.url, b"o" * 16)
    for each in (host, other):
        each.write(each.entries(keys, range(200)))
    server.bucket.put(foreign := f"kv/ucmd-1/{host.space.hex()}/notes.txt", b"mine")
    assert sum(host.records.purge(host.space)) == 200
    assert paths(server, host) == [foreign]
    assert not any(host.has(keys, 0, 200))
    assert all(Host(server.url, other.space).has(keys, 0, 200))


def test_the_first_version_of_objects_is_read(server):
    with tarfile.open(Path(__file__).parents[1] / "samples/s3-1.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            server.bucket.put(f"kv/{member.name}", archive.extractfile(member).read())
    for start in range(5):
        assert all(Host(server.url, b"sample of S3 v1.").has(prompt(2, 5), start, 5, shards=2))


def test_the_usual_variables_give_the_credentials_and_the_endpoint(server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", stores.PASSWORD)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.ports[0]}")
    open_records(StoreUrl.parse("s3://bucket")).check()
    with pytest.raises(Exception, match="NoSuchBucket"):
        open_records(StoreUrl.parse("s3://absent")).check()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Exception, match="SignatureDoesNotMatch"):
        open_records(StoreUrl.parse("s3://bucket")).check()
