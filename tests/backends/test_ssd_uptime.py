"""Drives that fall behind, fill up with mixed sizes, or outgrow the daemon's memory."""

import random
import struct
import time

import lmdb

from support.engine import prompt
from ucmd.daemon.backend.write_budget import WriteBudget

BLOCK = 64 << 10


def test_a_slow_drive_takes_heads_and_the_rest_is_counted(start_daemon, start_engine, faulty_drive):
    daemon = start_daemon("--ssd", f"{faulty_drive}:128M", "--policy", "lru", dram="16M")
    engine = start_engine(daemon.socket, blocks=100)
    faulty_drive.limit(1 << 20, file="ucmd.slab")
    assert [engine.store(prompt(seed, 100)) for seed in range(12)] == [100] * 12
    assert faulty_drive.counts("ucmd.slab")["written_bytes"] < 600 * BLOCK
    in_dram = [engine.peek(prompt(seed, 100)) for seed in range(12)]
    faulty_drive.heal()
    ssd = daemon.flush()
    assert ssd["blocks"] + ssd["skipped_blocks"] == 1200
    daemon.end()
    engine = start_engine(daemon.start().socket, blocks=100, timeout=5)
    hits = [engine.load(prompt(seed, 100)) for seed in range(12)]
    assert sum(hits) == ssd["blocks"] < 900
    assert all(hit >= before for hit, before in zip(hits, in_dram, strict=True))


def test_a_durable_store_loses_nothing_to_a_slow_or_shaky_drive(
    start_daemon, start_engine, faulty_drive
):
    daemon = start_daemon("--ssd", f"{faulty_drive}:32M", dram="2M")
    engine = start_engine(daemon.socket, timeout=5)
    faulty_drive.limit(8 << 20, file="ucmd.slab")
    faulty_drive.fail(on="writes", file="ucmd.slab", times=3)
    assert [engine.store(prompt(seed, 20), durable=True) for seed in range(8)] == [20] * 8
    ssd = daemon.flush()
    assert (ssd["blocks"], ssd["skipped_blocks"]) == (160, 0)


def _extents_by_size(drive):
    with lmdb.open(str(drive / "ucmd.index"), subdir=False, lock=False) as db, db.begin() as rows:
        for key, value in rows.cursor():
            if key.startswith(b"p"):
                size = struct.unpack_from("<I", value, 52)[0]
                yield size, list(struct.iter_unpack("<II", value[84:]))


def test_mixed_sizes_do_not_fragment_a_full_drive(start_daemon, start_engine, drive):
    daemon = start_daemon(
        "--ssd", f"{drive}:64M", "--page-size", 4096, "--policy", "lru", dram="16M"
    )
    sizes, choose = {2 << 20: 2, 12 << 10: 40, 100 << 10: 8}, random.Random(0)
    engines = [start_engine(daemon.socket, blocks=n, block_bytes=b) for b, n in sizes.items()]
    for seed in range(500):
        engine = choose.choice(engines)
        engine.store(prompt(seed, choose.randint(1, engine.pool.blocks)), durable=True)
        for other in engines[1:]:  # Small blocks that stay in use keep their neighbours apart.
            other.peek(prompt(choose.randint(0, seed), 3))
    ssd = daemon.flush()
    assert ssd["written_bytes"] > 8 * ssd["capacity_bytes"]
    assert ssd["used_bytes"] > 0.8 * ssd["capacity_bytes"]
    daemon.end()
    pieces = [len(extents) for size, extents in _extents_by_size(drive) if size == 2 << 20]
    assert len(pieces) > 10
    assert sum(pieces) / len(pieces) <= 4


def test_a_prompts_small_blocks_pass_over_small_holes(start_daemon, start_engine, drive):
    daemon = start_daemon("--ssd", f"{drive}:64M", dram="16M")
    kept = start_engine(daemon.socket, block_bytes=4 << 10)
    gone = start_engine(daemon.socket, model="gone", block_bytes=16 << 10)
    for seed in range(100):
        for engine in kept, gone:
            engine.store(prompt(seed, 1))
    daemon.flush()
    assert daemon.ctl("purge", "gone").returncode == 0
    late = start_engine(daemon.socket, blocks=100, block_bytes=16 << 10)
    assert late.store(prompt(100, 100)) == 100
    daemon.end()
    extents = [each for size, own in _extents_by_size(drive) if size == 16 << 10 for each in own]
    assert sum(count for _, count in extents) == 100 * 4
    requests = {first for first, _ in extents} - {first + count for first, count in extents}
    assert len(requests) <= 4


def test_an_index_that_would_not_fit_in_memory_is_bounded(
    start_daemon, start_engine, directory, drive
):
    (directory / "sitecustomize.py").write_text(
        "import psutil\n"
        "real = psutil.virtual_memory\n"
        "psutil.virtual_memory = lambda: real()._replace(total=96 << 20)\n"
    )
    flags = "--ssd", f"{drive}:400M", "--page-size", 4096
    daemon = start_daemon(*flags, env={"PYTHONPATH": str(directory)})
    engine = start_engine(daemon.socket, blocks=1000, block_bytes=64, timeout=5)
    for seed in range(75):
        assert engine.store(prompt(seed, 1000), durable=True) == 1000
    assert 60_000 < daemon.flush()["blocks"] < 68_000
    assert engine.load(prompt(74, 1000)) == 1000


def test_only_time_that_has_passed_renews_the_write_budget(monkeypatch):
    budget, now, uptime = WriteBudget(100), time.time(), time.clock_gettime(time.CLOCK_BOOTTIME)
    budget.start_new_day()
    (row,) = budget.spend(100)
    for days in (1, 0, -1):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        assert (budget.start_new_day(), budget.left()) == (False, 0)
    restarted = WriteBudget(100)  # With the clock still a day behind.
    restarted.restore(row)
    assert (restarted.start_new_day(), restarted.left()) == (False, 0)
    monkeypatch.setattr(time, "clock_gettime", lambda clock: uptime + 86400)
    assert (budget.start_new_day(), budget.left()) == (True, 100)
