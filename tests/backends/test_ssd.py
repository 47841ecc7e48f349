"""The SSD tier, when nothing goes wrong."""

import json
import random
import signal

import numpy as np
import pytest

from support.daemon import eventually
from support.engine import prompt
from support.host import after, as_root
from ucmd import Namespace, block_layout

BLOCK = 64 << 10


@pytest.fixture
def daemon(start_daemon, drive):
    return start_daemon("--ssd", f"{drive}:64M", dram="8M")


def test_what_dram_evicts_is_loaded_from_ssd(daemon, start_engine):
    writer, reader = start_engine(daemon.socket), start_engine(daemon.socket, blocks=80)
    assert [writer.store(prompt(seed, 50), durable=True) for seed in range(16)] == [50] * 16
    assert daemon.dram()["blocks"] <= 128
    for seed in range(16):
        assert reader.kv.lookup(prompt(seed, 60)) == reader.load(prompt(seed, 60)) == 50
    ssd = daemon.flush()
    assert (ssd["blocks"], ssd["written_bytes"]) == (800, 800 * BLOCK)
    assert ssd["loaded_blocks"] >= 800 - 128


@pytest.mark.parametrize("policy", ["adaptive", "lru"])
def test_a_prefix_longer_than_dram_is_stored_and_loaded_whole(
    start_daemon, start_engine, drive, policy
):
    daemon = start_daemon("--ssd", f"{drive}:64M", "--policy", policy, dram="8M")
    engine, keys = start_engine(daemon.socket, blocks=600), prompt(1, 600)
    assert engine.store(keys, durable=True) == 600
    assert engine.kv.lookup(keys) == engine.load(keys) == 600
    assert engine.load(keys) == 600


def test_conversations_eight_times_dram_hit_as_if_all_were_in_dram(
    daemon, start_daemon, start_engine
):
    def hit_blocks(socket):
        engine, hits = start_engine(socket), 0
        for turn in range(1, 5):
            for user in random.Random(turn).sample(range(25), 25):
                keys = prompt(user, 10 * turn)
                hits += engine.load(keys[: engine.kv.lookup(keys)])
                engine.store(keys, durable=True)
        return hits

    assert hit_blocks(daemon.socket) == 25 * (10 + 20 + 30)
    assert hit_blocks(start_daemon(dram="8M").socket) < 25 * (10 + 20 + 30) / 2


def test_a_lookup_alone_starts_the_promotion(daemon, start_engine):
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 20))
    daemon.end()
    daemon.start()
    assert daemon.dram()["blocks"] == 0
    eventually(lambda: engine.kv.lookup(prompt(1, 20)) == 20)
    eventually(lambda: daemon.dram()["blocks"] == 20)


@pytest.mark.parametrize("block_bytes", [4, 4100, 1_002_240])
def test_any_block_size_comes_back_from_ssd(daemon, start_engine, block_bytes):
    engine = start_engine(daemon.socket, blocks=20, block_bytes=block_bytes)
    assert engine.store(prompt(1, 20), durable=True) == 20
    daemon.end()
    daemon.start()
    eventually(lambda: engine.client.connected and engine.peek(prompt(1, 20)))
    assert engine.load(prompt(1, 20)) == 20


def test_with_dram_gone_all_that_was_flushed_comes_back(daemon, start_engine):
    engine = start_engine(daemon.socket)
    for seed in range(8):
        engine.store(prompt(seed, 60), durable=True)
    assert "480 blocks" in daemon.ctl("flush").stdout
    daemon.end(signal.SIGKILL)
    for segment in daemon.segments():
        segment.unlink()
    engine = start_engine(daemon.start().socket)
    assert daemon.dram()["blocks"] == 0
    assert [engine.load(prompt(seed, 60)) for seed in range(8)] == [60] * 8
    assert daemon.flush()["written_bytes"] == 0


def test_drives_share_the_blocks_and_may_change_places(start_daemon, start_engine, directory):
    flags = []
    for name in ("a", "b: with [odd] text"):
        (directory / name).mkdir()
        flags.append(f"--ssd={directory / name}:16 mb")
    daemon = start_daemon(*flags, dram="8M")
    engine = start_engine(daemon.socket, blocks=400)
    assert engine.store(prompt(1, 400), durable=True) == 400
    assert all(drive["used_bytes"] > 100 * BLOCK for drive in daemon.flush()["drives"])
    daemon.end()
    daemon = start_daemon(*reversed(flags), dram="8M")
    assert start_engine(daemon.socket, blocks=400).load(prompt(1, 400)) == 400


def test_the_cap_holds_across_restarts_and_resizes(start_daemon, start_engine, drive):
    for number, megabytes in enumerate((16, 16, 4, 32)):
        daemon = start_daemon("--ssd", f"{drive}:{megabytes}M", dram="2M")
        engine = start_engine(daemon.socket)
        earlier = sum(engine.load(prompt(seed, 16)) for seed in range(40 * number))
        assert (earlier > 0) == (number > 0)
        for seed in range(40 * number, 40 * number + 40):
            assert engine.store(prompt(seed, 16), durable=True) == 16
        assert 0.9 < daemon.flush()["used_bytes"] / (megabytes << 20) <= 1
        assert daemon.ssd()["damaged_entries"] == 0
        daemon.end()
        assert (drive / "ucmd.slab").stat().st_size == megabytes << 20


def test_a_full_drive_loses_tails_before_heads(start_daemon, start_engine, drive):
    daemon = start_daemon("--ssd", f"{drive}:8M", dram="2M")
    engine = start_engine(daemon.socket)
    for seed in range(6):
        engine.store(prompt(seed, 50), durable=True)
    daemon.end()
    engine = start_engine(daemon.start().socket)
    assert sum(engine.load(prompt(seed, 50)) for seed in range(6)) == daemon.ssd()["blocks"] > 100


def test_shards_on_ssd_hit_only_together(daemon, start_engine):
    client, keys = start_engine(daemon.socket).client, prompt(1, 8)
    pools = [np.full((8, 5000), rank + 1, np.uint8) for rank in range(2)]
    namespace = Namespace("tp", 16, {str(rank): [block_layout([pools[rank]])] for rank in range(2)})
    ranks = [client.open(namespace, [pools[rank]], str(rank)) for rank in range(2)]
    assert [kv.store(keys[:n], range(n)).wait() for kv, n in zip(ranks, (8, 5), strict=True)]
    daemon.end()
    daemon.start()
    assert eventually(lambda: ranks[0].lookup(keys)) == 5
    for rank, (kv, pool) in enumerate(zip(ranks, pools, strict=True)):
        pool[:] = 0
        assert kv.load(keys[:5], range(5)).wait() == 5
        assert (pool[:5] == rank + 1).all()


def test_the_days_write_budget_holds_across_restarts(start_daemon, start_engine, drive):
    flags = "--ssd", f"{drive}:64M", "--ssd-writes-per-day", "4M"
    for seed, written in ((1, 64), (2, 0)):
        daemon = start_daemon(*flags)
        engine = start_engine(daemon.socket, blocks=100)
        assert engine.store(prompt(seed, 100)) == engine.load(prompt(seed, 100)) == 100
        assert "took no more: over budget" in daemon.ctl("flush").stdout
        assert daemon.ssd()["written_bytes"] == written * BLOCK
        assert engine.load(prompt(1, 64)) == 64
        daemon.end()


@as_root
def test_a_file_system_without_o_direct_works(start_daemon, start_engine, drive):
    on_ramfs = after(f"mount -t ramfs ramfs {drive}", "--mount")
    daemon = start_daemon("--ssd", f"{drive}:32M", dram="2M", prefix=on_ramfs)
    engine = start_engine(daemon.socket, blocks=200)
    assert engine.store(prompt(1, 200), durable=True) == engine.load(prompt(1, 200)) == 200
    assert "has no O_DIRECT" in daemon.log()


def test_ls_and_stats_show_each_tier(daemon, start_engine):
    assert daemon.ctl("ls").stdout == "The cache is empty.\n"
    engine = start_engine(daemon.socket, blocks=160, model="[red]m\x1b[2J")
    engine.store(prompt(1, 160), durable=True)
    engine.kv.lookup(prompt(1, 7))
    daemon.flush()
    (space,) = json.loads(daemon.ctl("ls", "--json").stdout)
    assert (space["ssd_payload_bytes"], space["hit_blocks"]) == (160 * BLOCK, 7)
    assert 0 < space["payload_bytes"] <= 8 << 20
    assert "[red]m\\x1b[2J" in daemon.ctl("ls").stdout
    (row,) = (line for line in daemon.ctl("stats").stdout.splitlines() if line.startswith(" SSD"))
    assert row.split()[1:7] == ["10", "MiB", "64", "MiB", "15.6%", "160"]


def test_a_purge_empties_every_tier_for_good(daemon, start_engine):
    gone, kept = (start_engine(daemon.socket, blocks=99, model=m) for m in ("org/a@1", "org/ab@1"))
    for engine in (gone, kept):
        engine.store(prompt(1, 99), durable=True)
    daemon.flush()
    gone.kv.lookup(prompt(1, 99))
    assert "and 99 from SSD" in daemon.ctl("purge", "org/a").stdout
    assert gone.load(prompt(1, 99)) == 0
    daemon.crash_and_restart()
    eventually(lambda: kept.load(prompt(1, 99)) == 99 and gone.store(prompt(2, 1), durable=True))
    assert gone.load(prompt(1, 99)) == 0
    assert daemon.ctl("purge", "--all").returncode == 0
    eventually(lambda: daemon.dram()["used_bytes"] == daemon.ssd()["used_bytes"] == 0)
    assert kept.store(prompt(1, 9), durable=True) == kept.load(prompt(1, 99)) == 9


@pytest.mark.parametrize(
    ("arguments", "complaint"), [([], "or pass --all"), (["nothing"], "`ucmctl ls` lists them")]
)
def test_a_purge_needs_to_know_what(daemon, arguments, complaint):
    result = daemon.ctl("purge", *arguments)
    assert result.returncode == 1
    assert complaint in result.stderr
