"""What an operator does to a daemon that serves vLLM, and what its users ask of it."""

import json
import signal
import subprocess
import threading

import pytest

from engines.vllm.engine import agree, connector, counters, finish_saves, generate, reset
from engines.vllm.host import Host
from engines.vllm.models import save_model, tokens
from support.config_file import ConfigFile
from support.daemon import UCMCTL, eventually
from ucmd.ctl.simulate.model_size import model_size
from ucmd.ipc.wire import control


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operations")
    file = ConfigFile(folder / "ucmd.toml", dram="256M")
    with Host(None, ["--config", file.path]) as host:
        # 4 KiB of KV for each token, and little to compute.
        model = save_model("full", folder / "model", num_key_value_heads=4, head_dim=64)
        yield file, host, host.start(model, kv_transfer_config=connector(fixed_weights=True))


def forgetting(engine, prompt, **options):
    engine.call(reset)
    return engine.ask(prompt, **options)


def test_dram_and_drives_change_under_load(served):
    file, host, engine = served
    daemon, prompts = host.daemon, [tokens(1025, seed) for seed in range(40)]  # 160 MiB in all.
    (drive := host.directory / "drive").mkdir()
    cold = engine.call(generate, prompts)
    engine.call(finish_saves)

    def served_during(**settings):
        reloading = threading.Thread(target=file.reload, args=(daemon,), kwargs=settings)
        engine.call(reset)
        loaded = host.traffic("loaded_blocks")
        engine.send(generate, prompts)
        eventually(lambda: host.traffic("loaded_blocks") > loaded, 60)
        reloading.start()
        replies = engine.receive()
        reloading.join()
        engine.call(finish_saves)
        assert all(map(agree, replies, cold))
        return sum(reply.cached for reply in replies) // 1024

    assert served_during(dram="1G") == 40
    assert daemon.dram()["capacity_bytes"] == 1 << 30
    assert served_during(ssd=[f"{drive}:512M"]) == 40
    daemon.flush()
    assert served_during(dram="128M") == 40
    eventually(lambda: daemon.dram()["allocated_bytes"] == 128 << 20)
    assert served_during() == 40
    assert daemon.ssd()["loaded_blocks"] > 0
    served_during(ssd=None)
    assert daemon.workers() == []
    assert served_during(dram="256M") > 0


def test_a_cache_salt_is_purged_and_a_request_can_stay_out(served, fresh):
    _, host, engine = served
    prompt = fresh(400)
    for salt in ("alice", "bob", None):
        engine.ask(prompt, salt=salt, new_tokens=130)
    assert "Purged 4 blocks" in host.daemon.ctl("purge", "--salt", "alice").stdout
    hits = [forgetting(engine, prompt, salt=salt).cached for salt in ("alice", "bob", None)]
    assert hits == [0, 384, 384]

    for value in (False, "false", 0):
        stored = host.traffic("stored_blocks")
        longer = forgetting(engine, prompt + fresh(300), extra_args={"ucmd_store": value})
        assert (longer.cached, host.traffic("stored_blocks")) == (384, stored)


def test_a_served_request_pins_its_prompt(served, fresh):
    file, host, engine = served
    file.reload(host.daemon, dram="8M", decline_stores=False)
    engine.ask(prompt := fresh(300), extra_args={"ucmd_pin": 600})
    engine.ask(unpinned := fresh(300), extra_args={"ucmd_pin": "soon"})
    assert [pin["blocks"] for pin in control.ask(host.daemon.socket, "pins")["pins"]] == [2]
    for other in [fresh(1900) for _ in range(3)] * 2:
        forgetting(engine, other)
    assert [forgetting(engine, each).cached for each in (prompt, unpinned)] == [256, 0]
    file.reload(host.daemon, dram="256M")


def test_the_counters_agree_and_the_clients_have_names(served, fresh):
    _, host, engine = served

    def counts():
        engine.ask(fresh(8))  # Its steps report on the saves before it.
        return engine.call(counters)["vllm:ucmd_saved_blocks"], host.traffic("stored_blocks")

    before, head = counts(), fresh(512)
    engine.call(generate, [head + fresh(130) for _ in range(4)])
    engine.call(finish_saves)
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [8, 8]
    clients = {(c["engine"], c["role"], c["rank"]) for c in host.daemon.stats()["clients"]}
    assert clients == {("vLLM", "scheduler", ""), ("vLLM", "worker", "0")}


def test_the_engines_log_tells_of_a_late_daemon(host, tmp_path, fresh):
    host.daemon.end()
    engine = host.start(save_model("full", tmp_path))
    engine.ask(fresh(200))
    assert "ucmd has no daemon yet" in engine.log()
    host.daemon.start()
    eventually(lambda: "attached to the ucmd daemon" in engine.log())
    lines = [line for line in engine.log().splitlines() if "ucmd daemon" in line]
    assert " WARNING " in lines[0]
    assert " INFO " in lines[-1]


def test_a_models_size_is_what_its_engine_stores(pair, fresh):
    daemon, model = pair.host.daemon, model_size(str(pair.host.directory / "model"))
    command = [*UCMCTL, "trace", "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as trace:
        trace.stderr.readline()
        pair.first.ask(fresh(1500))
        trace.send_signal(signal.SIGINT)
        line = json.loads(trace.stdout.readline())
    size = line["block_tokens"]
    stored = sorted(
        (w, sum(shards)) for w, shards in line.get("groups", [(0, [line["block_bytes"]])])
    )
    scale = 2 if pair.kind == "recurrent" else 1  # That engine runs a float32 model in bfloat16.
    expected = [(-(-(window - 1) // size), n * size) for window, n in model.token_bytes.items()]
    expected += [(1, model.state_bytes)] * bool(model.state_bytes)
    assert stored == sorted((window, n // scale) for window, n in expected)
