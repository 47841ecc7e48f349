import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engine import prompt
from support.stores import Directory, await_serving, fetch_and_load
from ucmd import Client
from ucmd.backends.compression import compress, expand

BLOCKS = 64


def floats(seed, blocks=BLOCKS, values=50_001):
    """Normal numbers in bfloat16, in blocks that end inside a page."""
    normal = np.random.default_rng(seed).standard_normal((blocks, values), np.float32)
    return (normal.view(np.uint32) >> 16).astype(np.uint16)


def store_floats(daemon, seed):
    with Client(daemon.socket, timeout=10) as client:
        kv = client.register("floats", [floats(seed)])
        assert kv.store(prompt(seed, BLOCKS), range(BLOCKS)).wait() == BLOCKS
    return daemon.flush()


def load_floats(daemon, seed):
    with Client(daemon.socket, timeout=10) as client:
        pool = np.zeros_like(floats(seed))
        kv = client.register("floats", [pool])
        kv.fetch(prompt(seed, BLOCKS))
        count = kv.load(prompt(seed, BLOCKS), range(BLOCKS)).wait()
    assert np.array_equal(pool[:count], floats(seed)[:count])
    return count


@settings(derandomize=True, deadline=None)
@given(st.binary(min_size=1, max_size=300), st.integers(0, 300), st.binary(max_size=9))
def test_any_bytes_come_back_however_they_are_cut(data, cut, padding):
    def parts(memory):
        return [part for part in (memoryview(memory)[:cut], memoryview(memory)[cut:]) if part]

    copy = bytearray(len(data))
    assert expand(memoryview(compress(parts(data)) + padding), parts(copy))
    assert copy == data


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 1500), st.integers(0, 1500), st.binary(min_size=1, max_size=8))
def test_damage_never_raises_or_writes_out_of_bounds(length, at, noise):
    packed = bytearray(compress([floats(1, 1, 1000).data.cast("B")]))
    packed[at : at + len(noise)] = noise
    memory = bytearray(2010)
    expand(memoryview(packed[: length or None]), [memoryview(memory)[:2000]])
    assert memory[2000:] == bytes(10)


def test_a_compressed_ssd_holds_more_and_opens_with_or_without_the_flag(
    start_daemon, start_engine, drive
):
    size = 2 * floats(1).nbytes * 7 // 8
    daemon = start_daemon("--ssd", f"{drive}:{size}", "--ssd-compress")
    store_floats(daemon, 1)
    ssd = store_floats(daemon, 2)
    assert ssd["blocks"] == 2 * BLOCKS
    assert ssd["used_bytes"] == ssd["written_bytes"] < 0.8 * ssd["payload_bytes"]
    assert start_engine(daemon.socket).store(prompt(3, 4)) == 4  # These do not compress.
    assert daemon.end(signal.SIGTERM) == 0

    daemon = start_daemon("--ssd", f"{drive}:{size}")
    assert load_floats(daemon, 1) == load_floats(daemon, 2) == BLOCKS
    assert start_engine(daemon.socket).load(prompt(3, 4)) == 4
    daemon.ctl("purge", "--all")
    assert daemon.ssd()["used_bytes"] == 0


def test_a_damaged_compressed_record_on_ssd_is_a_miss(start_daemon, drive):
    daemon = start_daemon("--ssd", f"{drive}:16M", "--ssd-compress")
    store_floats(daemon, 1)
    daemon.end()
    slab = np.memmap(drive / "ucmd.slab", np.uint8, "r+")
    slab[np.flatnonzero(slab)[-2000]] ^= 1
    slab.flush()
    assert load_floats(daemon.start(), 1) < BLOCKS
    assert daemon.ssd()["damaged_entries"] == 1


@pytest.mark.parametrize("option", ["", "&compress=yes"])
def test_any_host_reads_what_one_compressed_into_a_shared_store(
    start_daemon, start_engine, directory, option
):
    store = Directory(directory).start()
    first, second = (
        await_serving(start_daemon("--store", url, "--store-wait", 30))
        for url in (store.url + "&compress=yes", store.url + option)
    )
    store_floats(first, 1)
    assert sum(file.stat().st_size for file in store.files()) < 0.75 * floats(1).nbytes
    start_engine(first.socket).store(prompt(3, 4))
    first.flush()
    assert load_floats(second, 1) == BLOCKS
    assert fetch_and_load(start_engine(second.socket), prompt(3, 4)) == 4
