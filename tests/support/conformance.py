"""Checks a shared store of any kind: `PYTHONPATH=tests python -m support.conformance URL`."""

import itertools
import os
import random
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

from ucmd.backends.shared.url import StoreUrl


def names(count):
    return [f"conformance-{secrets.token_hex(44)}" for _ in range(count)]


def cut(memory, *points):
    edges = [0, *points, len(memory)]
    return [memoryview(memory)[a:b] for a, b in itertools.pairwise(edges) if a < b]


def read(store, name, room, *points):
    memory = bytearray(room)
    (size,) = store.get([(name, cut(memory, *points))])
    return size, bytes(memory[:size])


def check_missing_names(store, other):
    absent = names(3)
    assert store.contains(absent) == [False] * 3
    assert store.get([(name, cut(bytearray(100))) for name in absent]) == [0] * 3
    store.delete(absent)


def check_another_client_reads_it_however_it_is_cut(store, other):
    for size in (1, 65, 4096, 100_001, (2 << 20) + 64):
        (name,), data = names(1), random.randbytes(size)
        store.put([(name, cut(data, size // 3, size // 2))])
        assert read(other, name, size, min(64, size)) == (size, data)


def check_a_record_of_very_many_buffers(store, other):
    (name,), data = names(1), random.randbytes(1500 * 64)
    store.put([(name, cut(data, *range(64, len(data), 64)))])
    assert read(other, name, len(data), *range(60, len(data), 60)) == (len(data), data)


def check_records_shorter_and_longer_than_their_room(store, other):
    (name,), data = names(1), random.randbytes(1000)
    store.put([(name, cut(data))])
    assert read(other, name, 5000, 64, 2000, 3000) == (1000, data)
    assert read(other, name, 500, 64)[0] > 500


def check_a_batch_keeps_its_order_around_gaps(store, other):
    batch = names(200)
    there = [index % 3 != 0 for index in range(200)]
    store.put([(n, cut(n.encode() * 9)) for n, put in zip(batch, there, strict=True) if put])
    assert other.contains(batch) == there
    memory = [bytearray(900) for _ in batch]
    sizes = other.get([(name, cut(room)) for name, room in zip(batch, memory, strict=True)])
    assert sizes == [900 * put for put in there]
    assert [room == name.encode() * 9 for name, room in zip(batch, memory, strict=True)] == there


def check_a_deleted_name_takes_new_bytes(store, other):
    (name,) = names(1)
    store.put([(name, cut(b"old"))])
    assert read(other, name, 3) == (3, b"old")
    other.delete([name])
    assert store.contains([name]) == [False]
    store.put([(name, cut(b"newer"))])
    assert read(other, name, 5) == (5, b"newer")


def check_racing_writers_never_show_a_part(store, other):
    contested = {name: random.randbytes(200_000) for name in names(30)}

    def race(client):
        for name, data in contested.items():
            assert read(client, name, len(data))[1] in (b"", data)
            client.put([(name, cut(data, 64))])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(race, [store, other] * 2))
    assert all(read(store, name, len(data))[1] == data for name, data in contested.items())


def check_a_purge_takes_one_prefix_if_it_can_list(store, other):
    prefix = f"conformance-{secrets.token_hex(8)}-"
    doomed = [f"{prefix}{number}" for number in range(1200)]
    spared = [prefix[:-1], f"{prefix[:-1]}0-1", f"x{prefix}1"]
    if store.can_delete_prefix():
        for at in range(0, len(doomed), 200):
            store.put([(name, cut(b"bytes")) for name in doomed[at : at + 200]])
        store.put([(name, cut(b"bytes")) for name in spared])
        if store.can_list():
            assert other.get_heads([doomed[0], f"{prefix}missing"], 3) == [b"byt", None]
        assert sum(other.delete_prefix(prefix)) >= len(doomed)
        assert not any(store.contains(doomed[:600]) + store.contains(doomed[600:]))
        assert all(store.contains(spared))
        assert sum(other.delete_prefix(prefix)) == 0


if __name__ == "__main__":
    url = StoreUrl.parse(sys.argv[1])
    clients = url.load()(url.url), url.load()(url.url)
    for title, check in list(globals().items()):
        if title.startswith("check_"):
            check(*clients)
            print("passed:", title.removeprefix("check_").replace("_", " "), flush=True)
    os._exit(0)  # As a worker does: a store is never asked to close.
