"""Every kind of shared store, with its real servers. Run it with `make test-stores`."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from support import stores
from support.daemon import eventually, run
from support.engine import prompt
from support.samples import BLOCK_BYTES, BLOCKS, SAMPLES, load_compressible
from support.splits import Model
from support.stores import PASSWORD, await_serving, fetch_and_load, state_of
from ucmd import Client, block_hashes

WITH_SERVERS = [kind for kind in stores.KINDS if kind is not stores.Directory]
WITH_NAMES = [kind for kind in stores.KINDS if kind is not stores.S3]
by_name = pytest.mark.parametrize(  # test_s3.py has these tests for objects.
    "store",
    WITH_NAMES,
    indirect=True,
    ids=lambda kind: kind.__name__,
)
_DAMAGE = """
import os, sys
from ucmd.backends.shared.url import StoreUrl
url, name = StoreUrl.parse(sys.argv[1]), sys.argv[2]
store, memory = url.load()(url.url), memoryview(bytearray(1 << 20))
(size,) = store.get([(name, [memory])])
assert size
memory[size // 2] ^= 1
store.delete([name])
store.put([(name, [memory[:size]])])
os._exit(0)
"""
_PUT_FILES = """
import os, pathlib, sys
from ucmd.backends.shared.url import StoreUrl
url, files = StoreUrl.parse(sys.argv[1]), list(map(pathlib.Path, sys.argv[2:]))
url.load()(url.url).put([(file.name, [memoryview(file.read_bytes())]) for file in files])
os._exit(0)
"""


@by_name
def test_what_the_first_release_stored_is_read(store, directory, start_host):
    shutil.unpack_archive(SAMPLES / "format-1.tar.xz", directory / "sample")
    files = (directory / "sample/shared").rglob("ucmd1-*")
    assert run([sys.executable, "-c", _PUT_FILES, store.url, *files]).returncode == 0
    daemon, engine = start_host(block_bytes=BLOCK_BYTES)
    assert fetch_and_load(engine, prompt(1, BLOCKS)) == BLOCKS
    assert load_compressible(daemon)


@by_name
def test_it_conforms(store):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    finished = run([sys.executable, "-m", "support.conformance", store.url], env=environment)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert finished.stdout.count("passed") == 8


@by_name
def test_a_second_daemon_serves_what_the_first_stored_unless_it_is_damaged(
    store, start_host, start_engine
):
    (first, writer), (second, reader) = start_host(), start_host()
    large = {"blocks": 12, "block_bytes": 2 << 20, "model": "large", "timeout": 10}
    assert start_engine(first.socket, **large).store(prompt(1, 12)) == 12
    keys = prompt(2, 64)
    assert writer.store(keys) == 64
    first.flush()
    (space,) = (each for each in first.stats()["namespaces"] if each["model"] == "model@1")
    name = f"ucmd1-{space['digest']}-0-0-{keys[40].hex()}"
    assert run([sys.executable, "-c", _DAMAGE, store.url, name]).returncode == 0

    assert fetch_and_load(start_engine(second.socket, **large), prompt(1, 14)[:12]) == 12
    assert fetch_and_load(reader, keys) == 40
    assert second.stats()["stores"][0]["damaged_entries"] == 1

    assert reader.store(keys) == 64  # As an engine does once it has recomputed them.
    second.flush()
    assert fetch_and_load(start_host()[1], keys) == 64


def test_an_engine_that_has_the_head_fetches_only_the_rest(start_host):
    (first, writer), (second, reader) = start_host(), start_host()
    keys = prompt(1, 64)
    assert writer.store(keys) == 64
    first.flush()
    assert reader.kv.fetch(keys, start=37)
    assert reader.load(keys[37:]) == 27
    assert second.stats()["stores"][0]["read_entries"] == 27


def test_a_purge_takes_one_model_out_of_the_store(store, start_host, start_engine):
    (first, writer), (second, reader) = start_host(), start_host()
    mine, theirs = prompt(1, 40), prompt(2, 40)
    assert writer.store(mine) == reader.store(theirs) == 40
    assert start_engine(first.socket, model="spared", timeout=10).store(mine) == 40
    first.flush()
    second.flush()
    assert fetch_and_load(reader, mine) == 40
    purged = first.ctl("purge", "model@1")
    assert purged.returncode == 0, purged.stderr

    third, fresh = start_host()
    assert fetch_and_load(writer, mine) == fetch_and_load(fresh, mine) == 0
    unlisted = isinstance(store, stores.Yuanrong)  # So it keeps what only another host wrote.
    assert fetch_and_load(fresh, theirs) == (40 if unlisted else 0)
    assert ("cannot list" in purged.stdout + purged.stderr) == unlisted
    assert fetch_and_load(start_engine(third.socket, model="spared", timeout=10), mine) == 40


def test_hosts_of_different_splits_share_and_are_purged_together(store, start_daemon, start_split):
    stores.check_splits_share(start_daemon, start_split, store.url)
    if isinstance(store, stores.Yuanrong):  # It cannot list, so it keeps what other hosts wrote.
        return
    daemon = await_serving(start_daemon("--store", store.url, "--store-wait", 30))
    model = Model(windows=(None, 2))
    start_split(daemon, 2, 2, model).peek(prompt(2, 1))  # This host has not met the other splits.
    assert daemon.ctl("purge", "split@1").returncode == 0
    assert fetch_and_load(start_split(daemon, 2, 1, model), prompt(1, 5)) == 0


def test_a_store_that_is_killed_gives_misses_and_rejoins(store, start_host):
    (first, writer), (second, reader) = start_host(wait=2), start_host(wait=2)
    assert writer.store(prompt(1, 16)) == 16
    first.flush()
    store.kill()
    assert fetch_and_load(reader, prompt(1, 16)) == 0
    assert writer.store(prompt(2, 16)) == 16
    assert fetch_and_load(writer, prompt(1, 20)) == 16
    eventually(lambda: state_of(first) == state_of(second) == "failed", 60)
    refused = first.ctl("flush")
    assert refused.returncode == 1
    assert "cannot write to" in refused.stderr

    store.start()
    await_serving(first).flush()
    await_serving(second)
    for seed in (1, 2):  # What it lost, and what it missed.
        eventually(lambda seed=seed: fetch_and_load(reader, prompt(seed, 16)) == 16, 30)
    # One line for each outage. A server that has just started may take no writes for a while.
    assert 1 <= first.log().count("not using") == first.log().count("sharing through") - 1
    shown = first.log() + first.ctl("stats").stdout + json.dumps(first.stats())
    assert PASSWORD[:5] not in shown


@pytest.mark.parametrize("store", WITH_SERVERS, indirect=True, ids=lambda kind: kind.__name__)
def test_a_store_that_is_stopped_gives_misses_and_rejoins(store, start_host):
    (first, writer), (second, reader) = start_host(), start_host(wait=0.5)
    assert writer.store(prompt(1, 16)) == 16
    first.flush()
    with store.stopped():
        assert fetch_and_load(reader, prompt(1, 16)) == 0
        eventually(lambda: state_of(second) in ("stalled", "failed"))
        assert reader.store(prompt(2, 16)) == 16
        assert fetch_and_load(reader, prompt(2, 20)) == 16
        assert second.ctl("stats").returncode == 0
    eventually(lambda: fetch_and_load(reader, prompt(1, 16)) == 16, 90)
    assert reader.client.faults == {}


@pytest.mark.parametrize("kind", WITH_SERVERS, ids=lambda kind: kind.__name__)
def test_a_wrong_address_gets_one_line_with_the_fix(kind, directory, start_daemon):
    daemon = start_daemon("--store", kind(directory).url)
    eventually(lambda: state_of(daemon) == "failed", 60)
    (line,) = (line for line in daemon.log().splitlines() if "://" in line)
    assert "check its address" in line
    assert PASSWORD[:5] not in line


@pytest.mark.parametrize("store", [stores.Valkey], indirect=True)
def test_a_wrong_password_is_named_but_not_shown(store, start_daemon):
    daemon = start_daemon("--store", store.url.replace("sw0rd", "hunter2"))
    eventually(lambda: state_of(daemon) == "failed", 60)
    assert "password" in daemon.log()
    assert "hunter2" not in daemon.log() + json.dumps(daemon.stats())


@pytest.mark.parametrize("store", [stores.Valkey], indirect=True)
def test_a_full_store_is_still_read_and_is_written_again_once_it_has_room(store, start_host):
    (first, writer), (_, reader) = start_host(), start_host()
    assert writer.store(prompt(1, 16)) == 16
    first.flush()
    store.cli("config", "set", "maxmemory-policy", "noeviction", "maxmemory", "1")
    assert reader.store(prompt(2, 16)) == writer.store(prompt(3, 16)) == 16
    eventually(lambda: state_of(first) == "read-only")
    assert fetch_and_load(reader, prompt(1, 16)) == 16
    store.cli("config", "set", "maxmemory", "0")
    eventually(lambda: fetch_and_load(reader, prompt(3, 16)) == 16, 60)
    await_serving(first)


def test_a_salt_and_old_records_are_erased_and_no_other(store, start_host, start_daemon):
    """One that cannot list its records loses those that the purging host has."""
    daemon, engine = start_host()
    secret, other = (block_hashes(range(20), 1, salt) for salt in ("alice", "bob"))
    for keys in (secret, other):
        engine.store(keys)
    daemon.flush()
    can_list = not isinstance(store, stores.Mooncake | stores.Yuanrong)
    purger = start_host()[0] if can_list else daemon
    done = purger.ctl("purge", "--salt", "alice")
    assert (done.returncode, "cannot list" not in done.stdout) == (0, can_list), done.stderr
    _, reader = start_host()
    assert [fetch_and_load(reader, keys) for keys in (secret, other)] == [0, 20]

    time.sleep(1)
    strict = await_serving(start_daemon("--store", store.url, "--max-age", 1))
    with Client(strict.socket, timeout=10) as client:
        kv = client.register("model@1", engine.pool.tensors)
        kv.fetch(other)
        assert kv.load(other, range(20)).wait() == 0
    eventually(lambda: start_host()[1].kv.prefetch(other) == 0, 30)
