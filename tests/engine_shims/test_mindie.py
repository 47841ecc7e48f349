"""The MindIE pool, on CPU tensors, with a real daemon."""

import itertools
import os
import signal
import time

import pytest

from support import mindie
from support.child import own_fork_server
from support.daemon import UCMCTL, eventually, run
from support.mindie import BLOCK_BYTES, get, hashes, put
from ucmd.engine_shims.common.versions import UnsupportedEngine
from ucmd.engine_shims.mindie import UnifiedCacheMempool

both_sizes = pytest.mark.parametrize("ranks", [1, 2])


def ctl(command, site):
    return run([*UCMCTL, command], env={**os.environ, "PYTHONPATH": str(site)})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("mindie")
    mindie.save_package(root)
    for name, content in (("first", b"1"), ("copy", b"1"), ("retrained", b"2")):
        mindie.save_weights(root / name, content * 1000)
    assert ctl("install-mindie", root).returncode == 0
    time.sleep(1.1)  # A process's start is known only to the second, and must follow the weights.
    with own_fork_server(["support.mindie", "ucmd.engine_shims.mindie"]):
        yield root


@pytest.fixture
def start_server(files, directory, cleanups, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(directory))
    numbers = itertools.count()

    def start(daemon, ranks, weights="first", **options):
        folder = directory / f"server-{next(numbers)}"
        socket = str(getattr(daemon, "socket", daemon))
        config = mindie.save_configs(folder, files / weights, ranks, socket=socket, **options)
        server = mindie.Server(files, config, ranks)
        cleanups.callback(server.close)
        return server

    return start


@both_sizes
def test_a_second_server_loads_what_the_first_stored(daemon, start_server, ranks):
    first, second = start_server(daemon, ranks), start_server(daemon, ranks, weights="copy")
    assert first.prefill(hashes(0, 5), hashes(1, 3)) == [0, 0]
    assert second.prefill(hashes(1, 3), hashes(2, 2), hashes(0, 9)) == [3, 0, 5]
    first.run(mindie.reallocate, [])
    assert first.prefill(hashes(0, 10)) == [9]
    assert first.look_up(hashes(0, 12), one_by_one=True) == 10
    assert daemon.stats()["namespaces"][0]["names"][0] == mindie.MODEL


def test_a_block_hits_only_once_every_rank_has_stored_it(daemon, start_server):
    server = start_server(daemon, 2)
    assert server.run(put, hashes(0, 4), ranks=[0]) == [[True] * 4]
    assert server.look_up(hashes(0, 4)) == 0
    server.run(put, hashes(0, 3), ranks=[1])
    assert server.prefill(hashes(0, 4)) == [3]


def test_only_the_same_weights_and_settings_share(daemon, start_server, monkeypatch):
    start_server(daemon, 1).prefill(hashes(0, 4))
    assert start_server(daemon, 1, weights="retrained").look_up(hashes(0, 4)) == 0
    assert start_server(daemon, 1, model={"plugin_params": "mtp"}).look_up(hashes(0, 4)) == 0
    monkeypatch.setenv("MINDIE_LOG_LEVEL", "debug")
    assert start_server(daemon, 1, model={"npuMemSize": 8}).look_up(hashes(0, 4)) == 4
    monkeypatch.setenv("ATB_SOMETHING_NEW", "1")
    assert start_server(daemon, 1).look_up(hashes(0, 4)) == 0


@both_sizes
def test_a_hit_is_held_until_it_is_read_and_no_longer(start_daemon, start_server, ranks):
    dram = 16 * ranks * BLOCK_BYTES
    daemon = start_daemon("--hold-seconds", 1, "--policy", "lru", dram=str(dram))
    server, other = start_server(daemon, ranks), start_server(daemon, ranks)
    server.prefill(hashes(0, 6))
    assert [server.look_up(hashes(0, 6)) for _ in range(2)] == [6, 6]
    assert server.run(get, hashes(0, 6)) == ["right"] * ranks
    time.sleep(1.5)
    for seed in range(1, 16):
        other.prefill(hashes(seed, 4))
    assert server.run(get, hashes(0, 6)) == ["right"] * ranks
    time.sleep(0.5)
    for seed in range(16, 32):
        other.prefill(hashes(seed, 4))
    assert server.look_up(hashes(0, 6)) == 0


def test_the_prompts_of_one_put_are_evicted_apart_and_tail_first(start_daemon, start_server):
    daemon = start_daemon("--policy", "lru", dram="2M")
    server, room = start_server(daemon, 1), (2 << 20) // BLOCK_BYTES
    server.prefill(hashes(0, 20), hashes(1, 20))
    assert server.prefill(hashes(1, 20)) == [20]
    server.prefill(hashes(2, room - 40 + 5))
    assert [server.look_up(hashes(seed, 20)) for seed in (0, 1)] == [15, 20]


@both_sizes
def test_it_serves_misses_with_no_daemon_and_hits_once_there_is_one(
    start_daemon, start_server, directory, ranks
):
    server = start_server(directory / "late.sock", ranks)
    assert server.look_up(hashes(0, 3)) == 0
    assert server.run(put, hashes(0, 3)) == [[False] * 3] * ranks
    start_daemon(socket=directory / "late.sock")
    eventually(lambda: server.prefill(hashes(0, 3)) == [3])


@both_sizes
def test_a_read_outlasts_a_crash_and_a_stop_of_the_daemon(daemon, start_server, ranks):
    server = start_server(daemon, ranks, wait_seconds=60)
    server.prefill(hashes(0, 5))
    assert server.look_up(hashes(0, 5)) == 5
    daemon.end(signal.SIGKILL)
    server.begin(get, hashes(0, 5))
    daemon.start()
    assert server.end() == ["right"] * ranks
    eventually(lambda: server.look_up(hashes(0, 5)) == 5)
    with daemon.stopped():
        server.begin(get, hashes(0, 5))
        assert server.look_up(hashes(0, 5)) == 0
    assert server.end() == ["right"] * ranks


@both_sizes
def test_a_read_that_fails_raises(daemon, start_server, ranks):
    server = start_server(daemon, ranks, wait_seconds=0.3)
    server.prefill(hashes(0, 5))
    assert server.look_up(hashes(0, 5)) == 5
    assert daemon.ctl("purge", "--all").returncode == 0
    for answer in server.run(get, hashes(0, 5)):
        assert answer.startswith("LoadFailed: ucmd could not load 5 of 5 blocks")
    server.prefill(hashes(1, 5))
    assert server.look_up(hashes(1, 5)) == 5
    daemon.end(signal.SIGKILL)
    assert all(answer.startswith("LoadFailed") for answer in server.run(get, hashes(1, 5)))
    assert server.prefill(hashes(1, 5)) == [0]


def test_keys_that_it_cannot_read_are_misses(daemon, start_server):
    server = start_server(daemon, 1)
    server.prefill([7])
    for key in ("7_0_1_another_model", "7_1_1_my_model", f"{1 << 64}_0_1_my_model", "", None):
        assert server.ask_scheduler([key]) == [False]
    assert server.ask_scheduler([]) == []
    assert server.ask_scheduler(["7_0_1_my_model"]) == [True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backend": {"multiNodesInferEnabled": True}}, "several hosts"),
        ({"model": {"cp": 2}}, "context or sequence parallelism"),
        ({"deployment": {"LoraModules": [{"name": "a"}]}}, "adapters"),
        ({"deployment": {"ModelConfig": []}}, "is not MindIE's configuration"),
        ({"model": {"modelWeightPath": "/nowhere"}}, "cannot read /nowhere/config.json"),
        ({"wait_seconds": "long"}, "wait_seconds"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(files, directory, changes, message):
    config = mindie.save_configs(directory / "server", files / "first", **changes)
    with pytest.raises(UnsupportedEngine, match=message):
        UnifiedCacheMempool(str(config), "scheduler")


def test_installing_keeps_an_earlier_pool_and_removing_puts_it_back(directory):
    assert "has no mindie_llm" in ctl("install-mindie", directory).stderr
    module = mindie.save_package(directory) / "unifiedcache_mempool.py"
    module.write_text("earlier")
    for _ in range(2):
        assert ctl("install-mindie", directory).returncode == 0
        assert "ucmd.engine_shims.mindie" in module.read_text()
    for _ in range(2):
        assert ctl("uninstall-mindie", directory).returncode == 0
        assert module.read_text() == "earlier"
    module.unlink()
    for command in ("install-mindie", "uninstall-mindie"):
        ctl(command, directory)
    assert [each.name for each in module.parent.iterdir()] == ["factory.py"]
