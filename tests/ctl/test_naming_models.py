"""Commands, quotas and metrics show and accept the names that operators know."""

import pytest

from support.engine import prompt
from support.metrics import scrape
from support.stores import free_port

KEYS = prompt(1, 4)
HUB_NAME = "meta-llama/Llama-3.1-8B-Instruct-with-a-name-that-is-longer-than-a-terminal-is-wide"


@pytest.fixture
def serve(start_engine):
    def start(daemon, model, *names, **facts):
        engine = start_engine(daemon.socket)
        engine.kv = engine.client.register(model, engine.pool.tensors, names=names, facts=facts)
        assert engine.store(KEYS) == 4
        return engine

    return start


def three_llamas(daemon, serve):
    return [
        serve(daemon, "llama@1", "chat", HUB_NAME),
        serve(daemon, "llama@2", "code"),
        serve(daemon, "llama@3"),
    ]


def hits(engines):
    return [engine.peek(KEYS) for engine in engines]


def test_an_ambiguous_name_lists_its_matches_and_removes_nothing(daemon, serve):
    engines = three_llamas(daemon, serve)
    for arguments in (["llama"], ["chat", "llama"]):
        refused = daemon.ctl("purge", *arguments)
        assert (refused.returncode, hits(engines)) == (1, [4, 4, 4])
        assert {"chat", "code", "llama@3"} <= set(refused.stderr.split())
    assert f"did you mean {HUB_NAME!r}" in daemon.ctl("purge", HUB_NAME.split("/")[1]).stderr
    assert daemon.ctl("purge", "llama", "--all-matches").returncode == 0
    assert hits(engines) == [0, 0, 0]


def test_a_name_purges_its_model_in_every_layout_and_no_other(daemon, serve):
    engines = [*three_llamas(daemon, serve), serve(daemon, "llama@1", "chat", dtype="fp8")]
    purged = daemon.ctl("purge", "chat").stdout
    assert f"also called {HUB_NAME}" in purged
    assert "Engines' own caches can save these blocks again" in purged
    assert hits(engines) == [0, 4, 4, 0]
    (digest,) = (s["digest"] for s in daemon.stats()["namespaces"] if s["name"] == "code")
    assert daemon.ctl("purge", digest[:8], "llama@3").returncode == 0
    assert hits(engines) == [0, 0, 0, 0]


def test_every_view_has_the_names(start_daemon, serve):
    port = free_port()
    daemon = start_daemon("--metrics", port, "--quota=llama:50%,code:10%,typo:5%")
    engines = three_llamas(daemon, serve)
    assert {"chat", HUB_NAME, "llama@1", "code", "llama@3"} <= set(daemon.ctl("ls").stdout.split())
    stats = daemon.ctl("stats").stdout
    assert "Quota code:10% covers code (" in stats
    assert "Quota typo:5% covers nothing yet" in stats
    doctor = daemon.ctl("doctor").stdout
    assert "Several models share the quota of 'llama': chat (" in doctor
    assert "The quota of 'typo' covers no model" in doctor
    models = {s.labels["model"] for s in scrape(port) if s.name == "ucmd_model_dram_bytes"}
    assert models == {"chat", "code", "llama@3"}
    assert hits(engines) == [4, 4, 4]
