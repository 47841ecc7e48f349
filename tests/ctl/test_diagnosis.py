"""Each mistake is set up, and must be named by `ucmctl stats` or `ucmctl doctor`."""

import json
import os
import sys

import psutil
import pytest

from support.daemon import UCMCTL, eventually, run, stop_process
from support.engine import Pool, prompt
from support.host import AS_NOBODY, as_root
from support.stores import Directory, await_serving, fetch_and_load
from ucmd import Client, Namespace, block_layout

HOSTILE = 'a"b\n\x1b[31m[bold red]x[/]\\ ../../{{m}}\ud800'


def missed(daemon):
    traffic = daemon.stats()["traffic"]
    causes = traffic["missed_blocks"]
    assert sum(causes.values()) == traffic["requested_blocks"] - traffic["hit_blocks"]
    return {cause: blocks for cause, blocks in causes.items() if blocks}


def shown(daemon):
    return " ".join(daemon.ctl("stats").stdout.split())


def warnings(daemon):
    finished = daemon.ctl("doctor", "--json")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    found = [each for each in json.loads(finished.stdout) if each["level"] != "ok"]
    assert all(each["fix"] for each in found)
    return "\n".join(f"{each['text']} {each['fix']}" for each in found)


def test_a_working_cache_has_no_warning_and_counts_what_it_saved(daemon, start_engine):
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 20))
    assert engine.kv.lookup(prompt(1, 25)) == engine.load(prompt(1, 25)) == 20
    eventually(lambda: daemon.stats()["traffic"]["saved_tokens"] == 20 * 16)
    assert missed(daemon) == {"never_stored": 5}
    for times in daemon.stats()["latency"].values():
        assert times["count"] > 0
        assert 0 < times["p50_seconds"] <= times["p99_seconds"] <= 2 * max(times["seconds"], 1e-6)
    assert "saved 320 tokens Missed: 20.0% never stored" in shown(daemon)
    assert "model@1" not in warnings(daemon)
    assert [space["model"] for space in daemon.stats()["namespaces"]] == ["model@1"]


def test_evicted_blocks_are_told_from_new_ones(start_daemon, start_engine):
    daemon = start_daemon("--policy", "lru", dram="4M")
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 40))
    engine.store(prompt(2, 54))
    assert engine.peek(prompt(1, 45)) == 10
    assert missed(daemon) == {"evicted": 30, "never_stored": 5}
    assert "were evicted. Raise --dram" in warnings(daemon)


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        (
            {"facts": {"config": '{"rope": {"factor": 2}, "layers": 4}'}},
            "config.rope.factor: 1 against 2",
        ),
        ({"facts": {"hash": "xxhash"}}, "hash: sha256 against xxhash"),
        ({"model": "renamed"}, "model: renamed against m@1"),
    ],
)
def test_the_part_in_which_two_namespaces_differ_is_named(daemon, changed, named):
    facts = {"config": '{"rope": {"factor": 1}, "layers": 4}', "hash": "sha256"}
    tensors = Pool(8, 64).tensors
    with Client(daemon.socket) as client:
        client.register("m@1", tensors, facts=facts).store(prompt(1, 8), range(8)).wait()
        client.register("unrelated", Pool(8, 128).tensors, 4).store(prompt(2, 8), range(8)).wait()
        facts |= changed.get("facts", {})
        assert (
            client.register(changed.get("model", "m@1"), tensors, facts=facts).lookup(prompt(1, 8))
            == 0
        )
        assert missed(daemon) == {"other_namespace": 8}
        assert f"They differ in {named}." in warnings(daemon)


def test_another_block_size_is_named_although_no_key_is_shared(daemon):
    with Client(daemon.socket) as client:
        for tokens in (16, 32):
            kv = client.register("m@1", Pool(8, 4 * tokens).tensors, tokens)
            kv.store(prompt(tokens, 8), range(8)).wait()
        assert "differ in block_tokens: 16 against 32" in warnings(daemon)


def test_engines_whose_keys_follow_the_hash_seed_are_told_so(daemon):
    script = """
import numpy, ucmd
keys = [hash(f"block {n}").to_bytes(16, "little", signed=True) for n in range(4)]
with ucmd.Client(required=True, timeout=10) as client:
    kv = client.register("m", [numpy.zeros((4, 64))])
    assert kv.lookup(keys) == 0 and kv.store(keys, range(4)).wait() == 4
"""
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed, "UCM_SOCKET": str(daemon.socket)}
        assert run([sys.executable, "-c", script], env=environment).returncode == 0
    for text in (warnings(daemon), shown(daemon)):
        assert "stores but has never loaded" in text
        assert "PYTHONHASHSEED" in text


def test_an_engine_that_never_loads_or_never_stores_is_named(daemon, start_engine):
    start_engine(daemon.socket, model="producer").store(prompt(1, 4))
    start_engine(daemon.socket, model="consumer").peek(prompt(2, 4))
    for text in (warnings(daemon), shown(daemon)):
        assert (
            "stores but has never loaded: it has made no lookup" in text.partition("producer (")[2]
        )
        assert "looks up but has never stored" in text.partition("consumer (")[2]


def test_it_is_named_beside_an_engine_of_the_same_model_that_works(daemon, start_engine):
    idle, working = start_engine(daemon.socket), start_engine(daemon.socket)
    idle.store(prompt(1, 4))
    working.load(prompt(1, 4))
    eventually(lambda: daemon.stats()["traffic"]["loaded_blocks"])
    assert warnings(daemon).count(f"(pid {os.getpid()}) stores but has never loaded") == 1


def test_a_missing_shard_and_a_missing_group_are_named(daemon):
    pool = Pool(8, 64)
    space = Namespace("split", 16, {name: [block_layout(pool.tensors)] for name in "ab"})
    with Client(daemon.socket) as client:
        kv = client.open(space, pool.tensors, "a")
        kv.store(prompt(1, 8), range(8)).wait()
        assert kv.lookup(prompt(1, 9)) == 0
        assert missed(daemon) == {"incomplete": 8, "never_stored": 1}

        kv = client.register("hybrid", [Pool(8, 64).tensors, pool.tensors], windows=(1, None))
        kv.store(prompt(2, 8), [[None, None, 2, *[None] * 5], range(8)]).wait()
        assert kv.lookup(prompt(2, 8)) == 3
        assert missed(daemon) == {"incomplete": 13, "never_stored": 1}
        assert kv.load(prompt(2, 3), [range(3)] * 2).wait() == 3
        eventually(lambda: daemon.stats()["traffic"]["saved_tokens"] == 3 * 16)
    assert "missing a group or shard. Check that every rank" in warnings(daemon)


def test_damage_on_a_drive_is_named(start_daemon, start_engine, drive):
    daemon = start_daemon("--ssd", f"{drive}:4M")
    start_engine(daemon.socket).store(prompt(1, 8))
    daemon.end()
    (drive / "ucmd.slab").write_bytes(bytes(4 << 20))
    engine = start_engine(daemon.start().socket)
    assert engine.load(prompt(1, 8)) == 0
    eventually(lambda: daemon.ssd()["blocks"] == 0)
    assert engine.peek(prompt(1, 8)) == 0
    assert missed(daemon) == {"damaged": 8}
    assert f"{drive} has returned 8 damaged records" in warnings(daemon)


def test_a_damaged_and_a_slow_shared_store_are_named(start_daemon, start_engine, directory):
    store = Directory(directory).start()
    daemon = await_serving(start_daemon("--store", store.url, "--store-wait", 2))
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 1))
    daemon.flush()
    daemon.end()
    engine = start_engine(await_serving(daemon.start()).socket)
    store.files()[0].write_bytes(bytes(1000))
    assert fetch_and_load(engine, prompt(1, 1)) == engine.peek(prompt(1, 1)) == 0
    assert missed(daemon) == {"damaged": 1}

    stop_process(psutil.Process(daemon.process.pid).children()[0].pid)
    assert engine.kv.fetch(prompt(2, 8))
    assert engine.peek(prompt(2, 8)) == 0
    assert missed(daemon) == {"damaged": 1, "too_slow": 8}
    assert "were too slow" in warnings(daemon)


def test_the_hosts_faults_are_warnings_with_fixes(start_daemon, directory):
    flags = "--no-lock", "--backing=memfd", "--socket-mode=666"
    daemon = start_daemon(*flags, "--hbm=200:1M", f"--store=file://{directory}/none?size=1G")
    eventually(lambda: daemon.stats()["stores"][0]["state"] == "failed", 30)
    text = warnings(daemon)
    for part in (
        "LimitMEMLOCK",
        "Restarts are cold",
        "Every user",
        "/none is failed: it is not a directory",
        "GPU 200 has no pool",
        "No engine is attached",
    ):
        assert part in text


def test_a_cache_that_does_not_work_is_an_error(start_daemon, start_engine, directory):
    finished = run([*UCMCTL, "doctor", "--socket", directory / "none.sock"])
    assert (finished.returncode, "Fix: Start it" in finished.stdout) == (1, True)

    daemon = start_daemon("--hold-seconds", 600, dram="4M")
    engine = start_engine(daemon.socket)
    assert engine.store(prompt(1, 64)) == engine.kv.lookup(prompt(1, 64)) == 64
    finished = daemon.ctl("doctor")
    assert (finished.returncode, "did not load" in finished.stdout) == (1, True)


@as_root
def test_a_user_who_may_not_connect_is_told_the_fix(daemon):
    finished = run([*AS_NOBODY, *UCMCTL, "doctor", "--socket", daemon.socket])
    assert (finished.returncode, "--socket-group" in finished.stdout) == (1, True)


def test_a_models_name_stays_text(start_daemon, start_engine, drive, directory):
    store = Directory(directory).start()
    daemon = start_daemon("--ssd", f"{drive}:4M", "--store", store.url)
    for seed, revision in enumerate("12"):
        start_engine(daemon.socket, model=f"{HOSTILE}@{revision}").store(prompt(seed, 2))
    daemon.flush()
    for command in (["stats"], ["ls"], ["doctor"]):
        finished = run(
            [*UCMCTL, *command, "--socket", daemon.socket], env={**os.environ, "COLUMNS": "300"}
        )
        assert r'a"b\n\x1b[31m[bold red]x[/]\ ../../{{m}}' in finished.stdout
        assert "\x1b" not in finished.stdout + daemon.log()
    assert all(set(file.name) <= set("ucmd0123456789abcdef-") for file in store.files())
    assert sorted(path.name for path in drive.iterdir()) == [
        "ucmd.format",
        "ucmd.index",
        "ucmd.slab",
    ]
