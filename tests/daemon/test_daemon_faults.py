"""Whatever becomes of the daemon, an engine gets misses and goes on."""

import signal
from pathlib import Path

import pytest

from support.daemon import eventually
from support.engine import prompt
from ucmd import Client, DaemonUnavailable

KEYS = prompt(1, 20)


def _all_misses(engine):
    return (engine.kv.lookup(KEYS), engine.load(KEYS), engine.store(KEYS)) == (0, 0, 0)


def test_with_no_daemon_a_client_warns_once_and_attaches_when_one_starts(
    directory, start_daemon, start_engine, caplog
):
    socket = directory / "later.sock"
    engine = start_engine(socket)
    assert _all_misses(engine)
    assert engine.kv.match(KEYS) == (range(0), 0, None)
    (warning,) = caplog.messages
    assert str(socket) in warning
    assert engine.client.faults == {"detached": 5}
    start_daemon(socket=socket)
    eventually(lambda: engine.client.connected)
    assert engine.store(KEYS) == engine.load(KEYS) == 20


def test_a_required_daemon_that_is_absent_raises(directory):
    with pytest.raises(DaemonUnavailable, match=r"absent\.sock \(No such file"):
        Client(directory / "absent.sock", required=True)


def test_the_socket_comes_from_the_environment(daemon, monkeypatch):
    monkeypatch.setenv("UCM_SOCKET", str(daemon.socket))
    with Client(required=True):
        assert len(daemon.stats()["clients"]) == 1


@pytest.mark.parametrize("first", ["lookup", "load", "store"])
def test_a_stopped_daemon_gives_misses_and_gets_its_late_grants_back(
    daemon, start_engine, caplog, first
):
    engine = start_engine(daemon.socket, timeout=2)
    engine.store(KEYS)
    with daemon.stopped():
        act = engine.kv.lookup if first == "lookup" else getattr(engine, first)
        assert act(prompt(1, 30)) == 0
        assert all(_all_misses(engine) for _ in range(100))
    assert len(caplog.messages) == 1
    assert engine.client.faults == {"timeout": 301}
    eventually(lambda: engine.load(prompt(1, 30)) == 20)
    dram = daemon.dram()
    assert (dram["held_bytes"], dram["used_bytes"]) == (0, 20 << 16)


def test_attaching_to_a_stopped_daemon_has_a_deadline(daemon, start_engine):
    with daemon.stopped():
        engine = start_engine(daemon.socket)
        assert _all_misses(engine)
    eventually(lambda: engine.store(KEYS) == 20)
    eventually(lambda: len(daemon.stats()["clients"]) == 1)


def _mapped_arenas():
    return Path("/proc/self/maps").read_text().count("/dev/shm/ucmd-")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_client_lets_go_of_a_dead_daemons_arena_and_finds_the_next(daemon, start_engine, number):
    before = _mapped_arenas()
    engine = start_engine(daemon.socket)
    for seed in range(3):
        assert engine.store(prompt(seed, 20)) == engine.load(prompt(seed, 20)) == 20
        assert _mapped_arenas() == before + 1
        hold = engine.kv.match(prompt(seed, 20)).hold
        daemon.end(number)
        assert _all_misses(engine)
        if number == signal.SIGTERM:  # After a crash the next daemon takes the arena over.
            eventually(lambda: _mapped_arenas() == before)
        daemon.start()
        eventually(lambda: engine.client.connected)
        assert not engine.kv.renew(hold)
