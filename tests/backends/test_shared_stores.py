"""Daemons that share a store. The store is a directory here; tests/stores has the other kinds."""

import itertools
import os
import random
import signal
import sys
import tempfile
import tomllib
from pathlib import Path

import psutil
import pytest

from support import manual
from support.daemon import eventually, run, stop_process
from support.engine import POISON, Pool, prompt
from support.host import refusal
from support.stores import Directory, await_serving, fetch_and_load, state_of
from ucmd import Client, Namespace, block_layout
from ucmd.backends.shared import trimmer
from ucmd.backends.shared.directory import DirectoryStore


@pytest.fixture
def store(directory):
    return Directory(directory).start()


@pytest.fixture
def start_host(store, start_daemon, start_engine):
    def start(*flags, url=None, wait=30, dram="64M", **options):
        flags = "--store", url or store.url, "--store-wait", wait, *flags
        daemon = await_serving(start_daemon(*flags, dram=dram))
        return daemon, start_engine(daemon.socket, timeout=10, **options)

    return start


def worker_of(daemon):
    (worker,) = psutil.Process(daemon.process.pid).children()
    return worker


def test_a_second_host_fetches_only_what_it_lacks(start_host):
    (first, writer), (second, reader) = start_host(), start_host()
    assert reader.store(prompt(1, 10)) == 10
    second.flush()
    assert writer.store(prompt(1, 50)) == 50
    assert "has been sent" in first.ctl("flush").stdout
    assert fetch_and_load(reader, prompt(1, 60)) == 50

    stats = second.stats()
    assert first.stats()["stores"][0]["written_entries"] == stats["stores"][0]["read_entries"] == 40
    assert stats["traffic"]["stored_blocks"] == 10
    assert stats["traffic"]["loaded_blocks"] == 50
    assert len(stats["clients"]) == 1


def test_a_plain_lookup_does_not_wait_for_the_store_but_starts_the_fetch(start_host):
    (first, writer), (second, reader) = start_host(), start_host()
    writer.store(prompt(1, 20))
    first.flush()
    worker = worker_of(second)
    stop_process(worker.pid)
    assert reader.kv.lookup(prompt(1, 20)) == 0
    assert not reader.kv.fetch(prompt(1, 20), wait=False)
    worker.resume()
    eventually(lambda: second.dram()["blocks"] == 20)
    assert reader.kv.fetch(prompt(1, 20), wait=False)
    assert reader.load(prompt(1, 20)) == 20


def test_a_fetch_does_not_take_the_answer_of_an_earlier_one(start_host):
    (first, writer), (_, reader) = start_host(), start_host()
    for seed in range(5):
        assert fetch_and_load(reader, prompt(seed, 4)) == 0
        writer.store(prompt(seed, 4))
        first.flush()
        assert fetch_and_load(reader, prompt(seed, 4)) == 4


def test_with_no_store_or_no_daemon_a_fetch_is_over_at_once(daemon, start_engine, directory):
    for socket in (daemon.socket, directory / "none.sock"):
        assert start_engine(socket).kv.fetch(prompt(1, 4), wait=False)


def test_a_fetched_prefix_is_a_hit_whatever_is_stored_before_its_lookup(start_host):
    first, writer = start_host()
    _, reader = start_host("--policy", "lru", dram="4M")
    writer.store(prompt(1, 30))
    first.flush()
    assert reader.kv.fetch(prompt(1, 30))
    assert [reader.store(prompt(seed, 30)) for seed in range(2, 6)] == [30] * 4
    assert reader.kv.lookup(prompt(1, 30)) == reader.load(prompt(1, 30)) == 30


def test_a_prefix_longer_than_dram_streams_in(start_host):
    (first, writer), (_, reader) = start_host(), start_host(dram="2M")
    writer.store(prompt(1, 64))
    first.flush()
    assert fetch_and_load(reader, prompt(1, 64)) == 64


def test_a_sharded_hybrid_model_fetches_only_its_windows(start_host, cleanups):
    (first, _), (second, _) = start_host(), start_host()
    keys, ids = prompt(1, 12), list(range(12))

    def rank(daemon, shard):
        pools = [Pool(12, 400 + 4 * len(shard)), Pool(12, 20_000)]
        layouts = {
            name: [block_layout(Pool(1, size).tensors) for size in (400 + 4 * len(name), 20_000)]
            for name in ("a", "bb")
        }
        client = cleanups.enter_context(Client(daemon.socket, timeout=10))
        space = Namespace("hybrid", 16, layouts, (None, 3))
        return client.open(space, [pool.tensors for pool in pools], shard), pools

    for shard in ("a", "bb"):
        kv, pools = rank(first, shard)
        for pool in pools:
            pool.fill(keys, ids)
        assert kv.store(keys, [ids, [*ids[:9], None, 10, 11]]).wait() == 12
    first.flush()
    for shard in ("a", "bb"):
        kv, (full, sliding) = rank(second, shard)
        sliding.poison()
        assert kv.fetch(keys)
        assert kv.lookup(keys) == 9
        assert kv.load(keys[:9], [ids[:9], ids[:9]]).wait() == 9
        assert full.holds(keys[:9], ids[:9])
        assert sliding.holds(keys[6:9], ids[6:9])
        assert (sliding.read(ids[:6]) == POISON).all()
    assert second.stats()["stores"][0]["read_entries"] == 2 * (9 + 3)


def open_hybrid(cleanups, daemon, windows, blocks, shards=("0",)):
    """A cache and its pools for each shard."""
    client = cleanups.enter_context(Client(daemon.socket, timeout=10))
    pools = {shard: [Pool(blocks, 64, layers=1) for _ in windows] for shard in shards}
    layouts = {shard: [block_layout(pool.tensors) for pool in pools[shard]] for shard in shards}
    space = Namespace("hybrid", 16, layouts, windows)
    return [(client.open(space, [p.tensors for p in pools[s]], s), pools[s]) for s in shards]


def test_a_fetch_finds_the_longest_prefix_that_the_window_rule_allows(start_host, cleanups):
    """Blocks are scattered over this host, the store and nowhere, against a plain model."""
    hosts, choose = [start_host("--page-size", 4096)[0] for _ in range(2)], random.Random(0)
    for seed in range(40):
        windows = choose.choice([(None, 3), (2,), (None, 1, 4), (5, None, None), (1, 2)])
        keys = prompt(seed, length := choose.randint(1, 70))
        ends = [choose.randint(0, length), choose.randint(0, length // 2)]
        has = [
            [
                {at for at in range(end) if window is None or choose.random() < share}
                for window in windows
            ]
            for end, share in zip(ends, (choose.choice([0.3, 0.9]), 0.2), strict=True)
        ]
        for daemon, groups, end in zip(hosts, has, ends, strict=True):
            ((kv, pools),) = open_hybrid(cleanups, daemon, windows, length)
            for pool in pools:
                pool.fill(keys, slice(length))
            ids = [[at if at in group else None for at in range(end)] for group in groups]
            assert kv.store(keys[:end], ids if len(ids) > 1 else ids[0]).wait() == end
            daemon.flush()
        longest = max(
            end
            for end in range(length + 1)
            if all(
                (far | near).issuperset(range(max(end - (window or end), 0), end))
                for window, far, near in zip(windows, *has, strict=True)
            )
        )
        assert kv.fetch(keys)
        assert kv.lookup(keys) == longest, seed


def test_a_hybrid_model_fetches_a_million_tokens(start_host, cleanups):
    url = f"file://{cleanups.enter_context(tempfile.TemporaryDirectory(dir='/dev/shm'))}?size=1G"
    first, second = (start_host("--page-size", 4096, url=url, dram="300M")[0] for _ in range(2))
    keys, windows = prompt(1, 1_000_000 // 16), (None, 4, 1)
    everywhere = list(range(len(keys)))
    near_the_end = [at if 59_990 <= at < 60_000 else None for at in everywhere]
    ((kv, pools),) = open_hybrid(cleanups, first, windows, len(keys))
    for pool in pools:
        pool.fill(keys, slice(None))
    assert kv.store(keys, [everywhere, near_the_end, near_the_end]).wait() == len(keys)
    first.flush()
    ((kv, pools),) = open_hybrid(cleanups, second, windows, len(keys))
    assert kv.fetch(keys)
    assert kv.lookup(keys) == kv.load(keys[:60_000], [everywhere[:60_000]] * 3).wait() == 60_000
    assert pools[0].holds(keys[:60_000], slice(60_000))
    assert pools[1].holds(keys[59_996:60_000], slice(59_996, 60_000))


def test_heads_are_the_last_to_have_been_used_in_a_store(start_host, store):
    daemon, engine = start_host()
    for turn in (10, 20):
        engine.store(prompt(1, turn)[turn - 10 :])
        daemon.flush()

    def head_to_tail():
        used = {file.name[-32:]: file.stat().st_mtime_ns for file in store.files()}
        return [used[key.hex()] for key in prompt(1, 20)]

    eventually(lambda: (times := head_to_tail()) == sorted(times)[::-1] and times[4] > times[-1])


def test_stores_are_asked_in_order_and_all_are_written(start_host, store, directory):
    (directory / "far").mkdir()
    far = Directory(directory / "far").start()
    for url, blocks in ((store.url, 10), (far.url, 30)):
        daemon, writer = start_host(url=url)
        writer.store(prompt(1, blocks))
        daemon.flush()
    both, reader = start_host("--store", far.url)
    assert fetch_and_load(reader, prompt(1, 30)) == 30
    reader.store(prompt(2, 5))
    counts = [(each["read_entries"], each["written_entries"]) for each in flushed(both)]
    assert counts == [(10, 5), (20, 5)]


def flushed(daemon):
    daemon.flush()
    return daemon.stats()["stores"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data, other: data[:20] + bytes([data[20] ^ 1]) + data[21:],
        lambda data, other: data[: len(data) // 2],
        lambda data, other: data[:10],
        lambda data, other: data + b"x",
        lambda data, other: other,
    ],
    ids=["payload", "header", "half", "stump", "longer", "another key's"],
)
def test_a_damaged_record_is_a_miss_and_is_removed(start_host, store, damage):
    daemon, engine = start_host()
    keys = prompt(1, 8)
    engine.store(keys)
    daemon.flush()
    victim, other = (next(f for f in store.files() if keys[at].hex() in f.name) for at in (5, 6))
    victim.write_bytes(damage(victim.read_bytes(), other.read_bytes()))
    second, reader = start_host()
    assert fetch_and_load(reader, keys) == 5
    assert second.stats()["stores"][0]["damaged_entries"] == 1
    assert not victim.exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_lost_worker_costs_only_misses_and_is_replaced(start_host, number):
    (first, writer), (second, reader) = start_host(), start_host(wait=0.3)
    writer.store(prompt(1, 20))
    first.flush()
    worker_of(second).send_signal(number)
    assert fetch_and_load(reader, prompt(3, 20)) == 0
    assert reader.store(prompt(2, 20)) == reader.load(prompt(2, 20)) == 20
    eventually(lambda: fetch_and_load(reader, prompt(1, 20)) == 20, 60)
    eventually(lambda: fetch_and_load(writer, prompt(2, 20)) == 20, 60)
    eventually(lambda: second.dram()["held_bytes"] == 0)


def test_a_clean_stop_and_a_warm_start_both_send_what_was_left(start_host, store):
    daemon, engine = start_host()
    worker = worker_of(daemon)
    stop_process(worker.pid)
    engine.store(prompt(1, 20))
    daemon.end(signal.SIGKILL)
    worker.resume()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    await_serving(daemon.start()).flush()
    assert len(store.files()) == 20

    eventually(lambda: engine.client.connected)
    worker = worker_of(daemon)
    stop_process(worker.pid)
    engine.store(prompt(2, 20))
    engine.store(prompt(3, 20))
    daemon.process.terminate()
    worker.resume()
    assert daemon.process.wait(30) == 0
    assert len(store.files()) == 60


def test_fetched_blocks_reach_the_ssd(start_host, drive):
    (first, writer), (second, reader) = start_host(), start_host("--ssd", f"{drive}:16M")
    writer.store(prompt(1, 20))
    first.flush()
    assert fetch_and_load(reader, prompt(1, 20)) == 20
    assert second.flush()["blocks"] == 20


def test_two_daemons_keep_a_directory_near_its_cap_and_the_newest_prefix_whole(start_host, store):
    url = f"file://{store.directory}/shared?size=8 mb"
    hosts = start_host(url=url), start_host(url=url)
    for seed, (daemon, engine) in zip(range(12), itertools.cycle(hosts), strict=False):
        engine.store(prompt(seed, 32))
        daemon.flush()
        assert sum(file.stat().st_size for file in store.files()) <= 1.05 * (8 << 20)
    assert len(store.files()) >= 100
    _, reader = start_host(url=url)
    assert [fetch_and_load(reader, prompt(seed, 32)) for seed in (0, 11)] == [0, 32]


def test_a_large_directory_is_trimmed_from_a_sample(store, monkeypatch):
    monkeypatch.setattr(trimmer, "_SAMPLE_FILES", 1000)
    roomy, record = DirectoryStore(store.url), [memoryview(bytes(1000))]
    roomy.put([(f"name-{number}", record) for number in range(4000)])
    for file in store.files():
        os.utime(file, (1, 1 + int(file.name.removeprefix("name-"))))
    tight = DirectoryStore(f"file://{store.directory}/shared?size=2000000")
    tight.put([(f"name-{number}", record) for number in range(4000, 4020)])
    left = sorted(int(file.name.removeprefix("name-")) for file in store.files())
    assert 1500 < len(left) < 2300
    assert left == list(range(left[0], 4020))


def test_a_missing_directory_is_named_once_and_joins_when_it_appears(start_daemon, directory):
    store = Directory(directory)
    daemon = start_daemon("--store", store.url)
    eventually(lambda: state_of(daemon) == "failed", 30)
    assert (
        f"file://{directory}/shared: it is not a directory; mount it" in daemon.ctl("flush").stderr
    )
    store.start()
    await_serving(daemon)
    assert daemon.log().count("not using") == 1


def test_the_manuals_own_store_works_through_an_entry_point(start_daemon, start_engine, directory):
    (directory / "sqlite_store.py").write_text(manual.snippets("docs/stores.md", "python")[0])
    (metadata := directory / "sqlite_store-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: sqlite-store\nVersion: 1\n")
    (project,) = tomllib.loads(*manual.snippets("docs/stores.md", "toml")).values()
    ((group, points),) = project["entry-points"].items()
    (metadata / "entry_points.txt").write_text(f"[{group}]\nsqlite = {points['sqlite']}\n")
    url, env = (
        f"sqlite://{directory}/kv.db",
        {"PYTHONPATH": f"{directory}:{Path(__file__).parent}:{Path(__file__).parents[1]}"},
    )
    (command,) = manual.commands("docs/stores.md", "PYTHONPATH=tests python")
    checked = run([sys.executable, *command[2:-1], url], env={**os.environ, **env})
    assert checked.returncode == 0, checked.stderr

    flags = "--store", url, "--store-wait", 30
    first, second = (await_serving(start_daemon(*flags, env=env)) for _ in range(2))
    start_engine(first.socket, timeout=10).store(prompt(1, 8))
    first.flush()
    assert fetch_and_load(start_engine(second.socket, timeout=10), prompt(1, 8)) == 8


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("/mnt/kv", "a store is a URL"),
        ("ftp://user:hunter2@bucket", "no store is called ftp://"),
        ("valkey://:hunter2/x@host", "%2F"),
        ("valkey://:hunter2@host:port", "bad host or port"),
        ("valkey://host&password=hunter2", "after a ?"),
        ("valkey://:hunter2@", "has no host"),
        ("valkey://host?password=hunter2&compress=zip", "yes or no"),
        ("file:///mnt/kv", "?size=1T"),
        ("file:///mnt/kv?size=big", "not a size"),
    ],
)
def test_a_bad_url_gets_one_line_with_no_password(directory, url, fix):
    line = refusal(directory, "--store", url)
    assert fix in line
    assert "hunter2" not in line


def test_a_missing_client_gets_the_command_that_installs_it(directory):
    (directory / "sitecustomize.py").write_text("import sys; sys.modules['redis'] = None")
    prefix = ["env", f"PYTHONPATH={directory}"]
    line = refusal(directory, "--store", "valkey://127.0.0.1:1", prefix=prefix)
    assert "pip install 'ucmd[valkey]'" in line
