"""The daemon's figures agree with what happened."""

import json
import subprocess
import urllib.request

import pytest

from support.daemon import UCMCTL, eventually
from support.engine import prompt
from support.stores import free_port


def test_doctor_is_no_traffic(daemon):
    before = daemon.stats()
    assert "A block was stored and loaded" in daemon.ctl("doctor").stdout
    after = daemon.stats()
    assert (after["traffic"], after["latency"]) == (before["traffic"], before["latency"])


def test_a_hand_off_is_no_hit_and_its_prefill_engine_is_not_idle(daemon, start_engine):
    prefill, decoder = start_engine(daemon.socket), start_engine(daemon.socket)
    for keys in (prompt(seed, 8) for seed in range(3)):
        prefill.kv.request(keys).match()
        prefill.store(keys, essential=True)
        assert decoder.kv.request(keys, handoff=True).match().longest == 8
        assert decoder.kv.load(keys, range(8), handoff=True).wait() == 8
    traffic = daemon.stats()["traffic"]
    assert [traffic[n] for n in ("handoffs", "lookups", "hit_blocks", "saved_tokens")] == [
        3,
        3,
        0,
        0,
    ]
    assert "never loaded" not in daemon.ctl("doctor").stdout


def test_a_store_says_how_many_blocks_were_new(daemon, start_engine):
    kv = start_engine(daemon.socket).kv
    for blocks, added in ((8, 8), (12, 4), (12, 0)):
        store = kv.store(prompt(1, blocks), range(blocks))
        assert (store.wait(), store.added) == (blocks, added)


def test_a_client_names_itself(daemon, start_engine, monkeypatch):
    monkeypatch.setenv("POD_NAME", "chat-0")
    identity = {"engine": "mine", "role": "worker", "rank": 1, "model": "a\x1b[2J\ud800" * 99}
    start_engine(daemon.socket, identity=identity)
    (client,) = daemon.stats()["clients"]
    assert (client["engine"], client["rank"], client["pod"]) == ("mine", "1", "chat-0")
    shown = daemon.ctl("stats").stdout + daemon.log()
    assert "mine worker 1 of a\\x1b" in shown
    assert "\x1b" not in shown
    with pytest.raises(ValueError, match="no 'rnak'"):
        start_engine(daemon.socket, identity={"rnak": 1})


def test_watch_gives_rates(daemon, start_engine):
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 8))
    command = [*UCMCTL, "stats", "--watch", "--json", "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        try:
            readings = [json.loads(watch.stdout.readline())]
            engine.store(prompt(2, 16))
            while readings[-1]["traffic"]["stored_blocks"] < 24:
                readings.append(json.loads(watch.stdout.readline()))
        finally:
            watch.kill()
    first, before, last = readings[0], readings[-2], readings[-1]
    seconds = last["daemon"]["uptime_seconds"] - before["daemon"]["uptime_seconds"]
    assert first["per_second"] is None
    stored = 24 - before["traffic"]["stored_blocks"]
    assert last["per_second"]["stored_blocks"] == pytest.approx(stored / seconds)


def test_prometheus_has_hits_by_model_quotas_pins_and_the_version(start_daemon, start_engine):
    port = free_port()
    daemon = start_daemon("--metrics", port, "--quota", "a:25%")

    def metrics():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            return reply.read().decode().splitlines()

    for hits in (4, 8):  # The namespace ends in between, and the counter goes on.
        engine = start_engine(daemon.socket, model="a")
        engine.store(prompt(1, 4))
        engine.peek(prompt(1, 6))
        engine.kv.pin(prompt(1, 2), 60)
        assert {
            f'ucmd_model_hit_blocks_total{{model="a"}} {hits}.0',
            'ucmd_quota_used_bytes{quota="a"} 262144.0',
            'ucmd_quota_limit_bytes{quota="a"} 1.6777216e+07',
            "ucmd_pinned_bytes 131072.0",
            f'ucmd_build_info{{version="{daemon.stats()["daemon"]["version"]}"}} 1.0',
        } <= set(metrics())
        engine.client.close()
        daemon.ctl("purge", "--all")
        eventually(lambda: not daemon.stats()["namespaces"])
