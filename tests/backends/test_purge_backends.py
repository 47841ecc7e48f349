"""A purge leaves no byte on a drive or in a shared store."""

import pytest

from support.daemon import eventually
from support.engine import content, prompt
from support.stores import Directory, await_serving, fetch_and_load, state_of

SIZE = 60_000  # So that blocks have padding.


@pytest.fixture
def store(directory):
    return Directory(directory).start()


def traces(file, keys):
    """How many of the blocks' beginnings and ends are in it."""
    data = file.read_bytes()
    rows = content(keys, 64 << 10)
    return sum(row[at : at + 64].tobytes() in data for row in rows for at in (0, SIZE + 64))


@pytest.mark.parametrize("flags", [[], ["--ssd-compress"]], ids=["plain", "compressed"])
def test_the_slab_loses_even_what_was_evicted_earlier(start_daemon, start_engine, drive, flags):
    daemon = start_daemon("--ssd", f"{drive}:4M", "--policy", "lru", *flags, dram="2M")
    secret = start_engine(daemon.socket, blocks=100, model="secret")
    other = start_engine(daemon.socket, block_bytes=SIZE, model="other")
    secret.store(keys := prompt(1, 60), durable=True)
    daemon.flush()
    assert other.store(prompt(2, 30), durable=True) == 30
    daemon.flush()
    assert traces(drive / "ucmd.slab", keys) > 0
    assert daemon.ctl("purge", "secret").returncode == 0
    assert traces(drive / "ucmd.slab", keys) == 0
    assert (drive / "ucmd.slab").stat().st_blocks * 512 >= 4 << 20
    daemon.end()
    assert (
        start_engine(daemon.start().socket, block_bytes=SIZE, model="other").load(prompt(2, 30))
        == 30
    )


def test_a_store_loses_the_namespace_and_no_other(start_daemon, start_engine, store):
    near, far = (await_serving(start_daemon("--store", store.url, dram="2M")) for _ in range(2))
    for daemon, model, seed in ((near, "secret", 1), (far, "secret", 2), (far, "theirs", 3)):
        engine = start_engine(daemon.socket, model=model)
        engine.store(prompt(seed, 10))
        daemon.flush()
        engine.client.close()
    start_engine(near.socket, model="other").store(prompt(4, 32))  # DRAM has none of it left.
    near.flush()
    said = near.ctl("purge", "secret").stdout
    assert "purge each" in said
    assert len(store.files()) == 42
    assert fetch_and_load(start_engine(near.socket, model="secret"), prompt(1, 10)) == 0
    assert near.ctl("purge", "--all").returncode == 0
    assert fetch_and_load(start_engine(near.socket, model="theirs"), prompt(3, 10)) == 10
    assert len(store.files()) == 10


def test_backends_that_were_away_are_purged_before_they_serve(
    start_daemon, start_engine, faulty_drive, store
):
    daemon = await_serving(start_daemon("--ssd", f"{faulty_drive}:4M", "--store", store.url))
    engine, keys = start_engine(daemon.socket), prompt(1, 10)
    engine.store(keys)
    daemon.flush()
    shared = store.directory / "shared"
    away = shared.rename(shared.with_name("away"))
    faulty_drive.fail()
    for worker in daemon.workers():
        worker.kill()
    eventually(lambda: state_of(daemon) == daemon.ssd()["drives"][0]["state"] == "failed")
    result = daemon.ctl("purge", "--all")
    assert (result.returncode, result.stderr.count("was not purged")) == (1, 2)

    away.rename(shared)
    faulty_drive.heal()
    eventually(lambda: state_of(daemon) == daemon.ssd()["drives"][0]["state"] == "serving", 30)
    assert fetch_and_load(engine, keys) == 0
    assert (store.files(), traces(faulty_drive / "ucmd.slab", keys)) == ([], 0)


def test_a_write_that_is_under_way_does_not_outlive_a_purge(
    start_daemon, start_engine, faulty_drive
):
    daemon = start_daemon("--ssd", f"{faulty_drive}:4M")
    engine, keys = start_engine(daemon.socket), prompt(1, 16)
    faulty_drive.limit(1 << 20, file="ucmd.slab", on="writes")
    engine.store(keys)
    assert daemon.ctl("purge", "--all").returncode == 0
    faulty_drive.heal()
    assert daemon.flush()["blocks"] == engine.load(keys) == 0
    assert traces(faulty_drive / "ucmd.slab", keys) == 0
