"""What every kind of store must do. A new kind needs only an entry in `LOCATIONS`."""

import contextlib
import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ucmd.backends.factory import STORE_KINDS, open_store
from ucmd.backends.store import StoreInUse, StoreSpec

PAGE = 4096
SIZE = 16 << 20
LOCATIONS = {"ssd": lambda request: str(request.getfixturevalue("drive"))}


@pytest.fixture(params=STORE_KINDS)
def spec(request):
    return StoreSpec(request.param, LOCATIONS[request.param](request), SIZE)


@pytest.fixture
def store(spec):
    with opened(spec) as store:
        yield store


def opened(spec):
    return contextlib.closing(open_store(spec))


def record(key, buffer_pages, extents, filled=True):
    buffers = [memoryview(mmap.mmap(-1, pages * PAGE)) for pages in buffer_pages]
    source = random.Random(key)
    for buffer in buffers if filled else ():
        for start in range(0, len(buffer), PAGE):
            buffer[start : start + PAGE] = source.randbytes(PAGE)
    return key, buffers, [(first * PAGE, pages * PAGE) for first, pages in extents]


def reads_back(store, records):
    """Into memory that is cut up differently."""
    empty = [
        (key, [memoryview(mmap.mmap(-1, sum(map(len, buffers))))], extents)
        for key, buffers, extents in records
    ]
    return store.read(empty) == [True] * len(records) and all(
        b"".join(wanted[1]) == got[1][0] for wanted, got in zip(records, empty, strict=True)
    )


def all_rows(store):
    return [row for batch in store.rows() for row in batch]


def test_scattered_memory_and_scattered_ranges_round_trip(store):
    records = [
        record(b"a", [1, 4, 2], [(9, 3), (0, 2), (20, 2)]),
        record(b"b", [5], [(2, 5)]),
        record(b"last", [1], [(SIZE // PAGE - 1, 1)]),
        record(b"many pieces", [1] * 1500, [(100, 1500)]),
    ]
    store.write(records)
    assert reads_back(store, records)
    into_pieces = record(b"b", [2, 1, 2], [(2, 5)], filled=False)
    assert store.read([into_pieces]) == [True]
    assert b"".join(into_pieces[1]) == records[1][1][0]


def test_a_range_can_be_given_to_another_key(store):
    neighbour, newer = record(b"neighbour", [2], [(4, 2)]), record(b"newer", [3], [(1, 3)])
    store.write([record(b"older", [4], [(0, 4)]), neighbour])
    store.write([newer])
    assert reads_back(store, [neighbour, newer])


def test_threads_read_and_write_at_once(store):
    def round_trip(number):
        records = [record(bytes([number]), [3, 5], [(8 * number, 8)])]
        store.write(records)
        return reads_back(store, records)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(round_trip, range(200)))


def test_changes_apply_in_order_and_rows_come_sorted(store):
    assert all_rows(store) == []
    rows = [(number.to_bytes(4), b"%d" % number) for number in range(10_000)]
    store.save(random.Random(0).sample(rows, len(rows)))
    store.save([(b"x", b"1"), (b"x", b""), (b"absent", b""), (b"y", b""), (b"y", b"2")])
    assert all_rows(store) == [*rows, (b"y", b"2")]


def test_bytes_and_rows_outlast_the_store(spec):
    records = [record(b"a", [4], [(7, 4)])]
    with opened(spec) as store:
        store.write(records)
        store.sync()
        store.save([(b"key", b"value")])
    with opened(spec) as store:
        assert all_rows(store) == [(b"key", b"value")]
        assert reads_back(store, records)


def test_it_has_one_owner_at_a_time(spec, store):
    with pytest.raises(StoreInUse):
        open_store(spec)
