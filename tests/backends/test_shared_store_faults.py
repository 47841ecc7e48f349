"""Shared stores that fail at the worst moment."""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from support.daemon import eventually
from support.engine import Pool, prompt
from support.stores import Directory, await_serving, fetch_and_load, state_of
from ucmd import Client, Namespace, block_layout
from ucmd.backends.shared import trimmer
from ucmd.backends.shared.directory import DirectoryStore
from ucmd.backends.shared.url import StoreUrl


class Switches:
    """Files, by which a test steers a store that runs in a worker."""

    def __init__(self, directory):
        self.directory = directory

    def set(self, name):
        (self.directory / name).touch()

    def clear(self, name):
        (self.directory / name).unlink()

    def is_set(self, name):
        return (self.directory / name).exists()

    def pause_at(self, name):
        while self.is_set(name):
            self.set(f"at-{name}")
            time.sleep(0.01)

    def await_pause(self, name):
        eventually(lambda: self.is_set(f"at-{name}"), 60)


class SwitchedStore(DirectoryStore):
    def __init__(self, url):
        self.switches = Switches(Path(urlsplit(url).path).parent)
        self.switches.pause_at("open")
        super().__init__(url)

    def put(self, records):
        self._fail_if("full")
        for name, _ in records:
            self.switches.pause_at(name.rpartition("-")[2])
        super().put(records)

    def get(self, records):
        self._fail_if("unreadable")
        for name, _ in records:
            self.switches.pause_at(f"get-{name.rpartition('-')[2]}")
        return super().get(records)

    def delete(self, names):
        self._fail_if("full")
        super().delete(names)

    def _fail_if(self, switch):
        switches = self.switches

        class Failure(Exception):
            def __str__(self):
                switches.pause_at("report")
                return switch

        if switches.is_set(switch):
            raise Failure


@pytest.fixture
def store(directory):
    return Directory(directory).start()


@pytest.fixture
def switches(directory):
    return Switches(directory)


@pytest.fixture
def launch(store, directory, start_daemon):
    (metadata := directory / "switched-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: switched\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[ucmd.stores]\nswitched = {Path(__file__).stem}:SwitchedStore\n"
    )
    url, env = (
        store.url.replace("file", "switched", 1),
        f"{directory}:{Path(__file__).parent}:{Path(__file__).parents[1]}",
    )
    return lambda wait=30, **options: start_daemon(
        "--store", url, "--store-wait", wait, env={"PYTHONPATH": env}, **options
    )


@pytest.fixture
def start_host(launch, start_engine):
    def start(**options):
        daemon = await_serving(launch(**options))
        return daemon, start_engine(daemon.socket, timeout=10)

    return start


def worker_of(daemon):
    (worker,) = psutil.Process(daemon.process.pid).children()
    return worker


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_flush_ends_if_a_lost_write_has_left_dram(start_host, switches):
    daemon, engine = start_host()
    keys = prompt(1, 1)
    switches.set(keys[0].hex())
    engine.store(keys)
    switches.await_pause(keys[0].hex())
    assert "was not purged" in daemon.ctl("purge", "--all").stderr
    eventually(lambda: daemon.log().count("sharing through") == 2, 60)
    try:
        eventually(lambda: daemon.stats()["stores"][0]["unsent_blocks"] == 0)
        daemon.flush()
    finally:
        daemon.end(signal.SIGKILL)  # A clean stop would flush too.


def test_a_store_that_takes_writes_again_is_serving_though_more_are_queued(start_host, switches):
    daemon, engine = start_host()
    first, second = prompt(1, 1), prompt(2, 1)
    for name in ("full", first[0].hex(), second[0].hex()):
        switches.set(name)
    engine.store(first)
    eventually(lambda: state_of(daemon) == "read-only")
    switches.clear("full")
    switches.await_pause(first[0].hex())
    engine.store(second)
    switches.clear(first[0].hex())
    switches.await_pause(second[0].hex())
    try:
        eventually(lambda: state_of(daemon) == "serving")
    finally:
        switches.clear(second[0].hex())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"])
def test_a_worker_that_hangs_as_it_opens_ends_with_its_daemon(launch, switches, number):
    switches.set("open")
    daemon = launch()
    switches.await_pause("open")
    worker = worker_of(daemon)
    daemon.end(number)
    eventually(lambda: has_exited(worker))


def test_a_failed_read_keeps_its_pages_while_the_store_could_write_to_them(start_host, switches):
    (first, writer), (second, reader) = start_host(), start_host()
    writer.store(prompt(1, 4))
    first.flush()
    switches.set("unreadable")
    switches.set("report")
    assert not reader.kv.fetch(prompt(1, 4), wait=False)
    switches.await_pause("report")
    held_bytes = second.dram()["held_bytes"]
    switches.clear("report")
    assert held_bytes == 4 * reader.pool.block_bytes
    eventually(lambda: second.dram()["used_bytes"] == 0)


def test_a_store_that_is_late_gives_the_head_in_all_shards(start_host, switches, cleanups):
    (first, _), (second, _) = start_host(), start_host(wait=3, dram="16M")
    keys, pool = prompt(1, 64), Pool(64, 64 << 10)
    space = Namespace("tp", 16, {str(rank): [block_layout(pool.tensors)] for rank in range(8)})

    def ranks(daemon):
        client = cleanups.enter_context(Client(daemon.socket, timeout=10))
        return [client.open(space, pool.tensors, str(rank)) for rank in range(8)]

    pool.fill(keys, slice(None))
    assert [kv.store(keys, range(64)).wait() for kv in ranks(first)] == [64] * 8
    first.flush()
    switches.set(late := f"get-{keys[6].hex()}")
    readers = ranks(second)
    assert readers[0].fetch(keys)
    eventually(lambda: state_of(second) == "stalled")
    assert 0 < (head := readers[0].lookup(keys)) <= 6
    assert [kv.load(keys[:head], range(head)).wait() for kv in readers] == [head] * 8

    switches.clear(late)  # The whole prefix is twice the size of DRAM.
    await_serving(second)
    for kv in readers:
        pool.poison()
        assert kv.lookup(keys) == kv.load(keys, range(64)).wait() == 64
        assert pool.holds(keys, slice(None))


def test_a_store_that_hangs_takes_no_room_from_engines(start_host):
    daemon, engine = start_host(dram="4M")
    worker_of(daemon).suspend()
    for seed in range(12):
        assert engine.store(prompt(seed, 48)) == engine.load(prompt(seed, 48)) == 48
    assert daemon.stats()["stores"][0]["skipped_blocks"] > 400
    daemon.end(signal.SIGKILL)


def test_a_file_that_a_crash_left_empty_is_removed(start_host, store):
    (first, writer), (second, reader) = start_host(), start_host()
    keys = prompt(1, 8)
    writer.store(keys)
    first.flush()
    (victim,) = (file for file in store.files() if keys[5].hex() in file.name)
    victim.write_bytes(b"")
    assert fetch_and_load(reader, keys) == 5
    assert second.stats()["stores"][0]["damaged_entries"] == 1
    assert not victim.exists()


def test_a_damaged_record_that_cannot_be_removed_is_only_a_miss(start_host, store, switches):
    (first, writer), (second, reader) = start_host(), start_host()
    keys = prompt(1, 8)
    writer.store(keys)
    first.flush()
    next(file for file in store.files() if keys[5].hex() in file.name).write_bytes(b"damaged")
    switches.set("full")
    assert fetch_and_load(reader, keys) == 5
    assert state_of(second) == "serving"


def test_a_slow_trim_is_spread_over_batches_so_the_worker_is_not_silent(store, monkeypatch):
    record = [memoryview(bytes(4000))]
    DirectoryStore(store.url).put([(f"old-{number}", record) for number in range(600)])
    for file in store.files():
        os.utime(file, (1, 1))
    ticks = itertools.count()  # A slow mount: each look at the clock finds it 0.1 s later.
    monkeypatch.setattr(trimmer, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 10))
    tight, names = DirectoryStore(store.url.rpartition("=")[0] + "=1M"), itertools.count()
    for _ in range(100):
        before = next(ticks)
        tight.put([(f"new-{next(names)}", [memoryview(b"x")]) for _ in range(16)])
        assert (next(ticks) - before) / 10 < 10
        if sum(file.stat().st_size for file in store.files()) <= 1 << 20:
            return
    pytest.fail("it was never trimmed")


@pytest.mark.parametrize("url", ["file://me:hunter2@nas/kv?size=1T", "file://me:hun/ter2@nas/kv"])
def test_a_directory_with_a_password_is_refused_without_it(url):
    with pytest.raises(ValueError, match="a directory is written like") as refusal:
        StoreUrl.parse(url)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("rest", "quoted"),
    [
        ("host?password=open+sesame", "open sesame"),
        ("host?secret_key=open%5Csesame", repr("open\\sesame")),
        ("host?access_key=open&secret_key=opensesame", "opensesame"),
    ],
)
def test_a_password_is_hidden_however_a_client_quotes_it(rest, quoted):
    url = StoreUrl("mine://host", "", False, f"mine://{rest}")
    assert url.redact(f"refused {quoted}").replace("'", "") == "refused ***"
