"""What `prefetch` and pins read from drives and stores, though no load follows."""

import pytest

from support.daemon import eventually
from support.engine import prompt
from support.stores import Directory, await_serving

# Of these tests' 128 blocks of DRAM, 32 may be read ahead of the loads that lookups announce.
WAYS = {
    "prefetch": lambda engine, keys: engine.kv.prefetch(keys),
    "prefetch without waiting": lambda engine, keys: engine.kv.prefetch(keys, wait=False),
    "pin": lambda engine, keys: engine.kv.pin(keys, 600),
    "lookup": lambda engine, keys: engine.peek(keys),
}


def empty_dram(daemon, engine):
    daemon.end()
    await_serving(daemon.start())
    eventually(lambda: engine.client.connected)


def await_dram(engine, keys, seconds=10):
    eventually(lambda: engine.kv.locate(keys) == ["dram"] * len(keys), seconds)


def test_prefetch_brings_a_prefix_from_a_drive_and_from_a_store(
    start_daemon, start_engine, drive, directory
):
    store = "--store", Directory(directory).start().url
    daemon = await_serving(start_daemon("--ssd", f"{drive}:64M", *store, dram="8M"))
    far = await_serving(start_daemon(*store))
    engine = start_engine(daemon.socket, blocks=128)
    start_engine(far.socket).store(prompt(9, 60))
    far.flush()
    for seed in (1, 2, 3):
        engine.store(prompt(seed, 128), durable=True)
    empty_dram(daemon, engine)
    assert engine.kv.locate(prompt(1, 128)) == ["ssd"] * 128
    assert daemon.ssd()["read_bytes"] == 0
    assert engine.kv.prefetch(prompt(1, 128)) == 64  # Half of DRAM.
    assert engine.kv.locate(prompt(1, 128)) == ["dram"] * 64 + ["ssd"] * 64
    assert engine.kv.prefetch(prompt(9, 64)) == 60
    assert engine.kv.locate(prompt(9, 64)) == ["dram"] * 60
    assert engine.load(prompt(9, 60)) == 60
    assert engine.kv.pin(prompt(2, 8), 60) == 8
    await_dram(engine, prompt(2, 8))


@pytest.mark.parametrize("way", WAYS)
def test_blocks_that_are_never_loaded_hold_up_no_prefetch(start_daemon, start_engine, drive, way):
    daemon = start_daemon("--ssd", f"{drive}:64M", "--hold-seconds", 600, dram="8M")
    engine = start_engine(daemon.socket)
    for seed in (1, 2, 3):
        engine.store(prompt(seed, 32), durable=True)
    empty_dram(daemon, engine)
    WAYS[way](engine, prompt(1, 32))
    await_dram(engine, prompt(1, 32))
    assert engine.kv.prefetch(prompt(2, 32)) == 32
    if way != "lookup":
        assert engine.peek(prompt(3, 32)) == 32
        await_dram(engine, prompt(3, 32), 5)


@pytest.mark.parametrize("wait", [True, False])
def test_a_store_fills_half_of_dram_and_lookups_still_read_ahead(
    start_daemon, start_engine, directory, wait
):
    store = "--store", Directory(directory).start().url, "--store-wait", 30
    daemon = await_serving(start_daemon(*store, "--hold-seconds", 600, dram="8M"))
    engine = start_engine(daemon.socket, blocks=128)
    for seed in (1, 2):
        assert engine.store(prompt(seed, 100), essential=True) == 100
        daemon.flush()
    empty_dram(daemon, engine)
    engine.kv.prefetch(prompt(1, 100), wait)
    await_dram(engine, prompt(1, 64))
    assert engine.kv.fetch(prompt(2, 16))
    assert engine.kv.locate(prompt(2, 16)) == ["dram"] * 16
    assert engine.kv.locate(prompt(1, 100)) == ["dram"] * 64 + ["store"] * 36


def test_a_pin_of_many_blocks_is_read_whole(start_daemon, start_engine, drive):
    daemon = start_daemon("--ssd", f"{drive}:64M", "--page-size", "4K", dram="128M")
    engine, keys = start_engine(daemon.socket, blocks=6000, block_bytes=4096), prompt(1, 6000)
    assert engine.store(keys, durable=True) == 6000
    empty_dram(daemon, engine)
    assert engine.kv.pin(keys, 600) == 6000
    await_dram(engine, keys)


def test_a_slow_drive_reads_all_of_a_pin(start_daemon, start_engine, faulty_drive):
    """A lookup's reads are given up with its hold."""
    flags = "--hold-seconds", 1, "--pin-share", 0.5
    daemon = start_daemon("--ssd", f"{faulty_drive}:64M", *flags, dram="8M")
    engine, keys = start_engine(daemon.socket), prompt(1, 64)
    assert engine.store(keys, durable=True) == 64
    empty_dram(daemon, engine)
    faulty_drive.limit(1 << 20, on="reads")
    assert engine.kv.pin(keys, 600) == 64
    await_dram(engine, keys, 20)
