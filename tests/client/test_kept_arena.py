"""A client keeps an arena mapped while the next daemon may adopt it, and no longer."""

import os
import signal
from pathlib import Path

import pytest

from support.daemon import eventually
from support.engine import prompt
from support.host import after, as_root
from ucmd import Client

KEYS = prompt(1, 20)


def _uses_of_arenas(pid="self"):
    """The process's mappings of arenas, and its descriptors of them."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    links = map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
    return {use for use in (*maps, *links) if "ucmd-" in use and "-arena" in use}


@pytest.fixture
def arenas():
    earlier = _uses_of_arenas()
    return lambda: _uses_of_arenas() - earlier


def test_the_mapping_outlives_the_daemon_but_the_lock_does_not(daemon, start_engine, arenas):
    engine = start_engine(daemon.socket)
    engine.store(KEYS)
    mapped = arenas()
    (lock,) = (path for path in daemon.segments() if "-lock-" in path.name)
    held = f":{lock.stat().st_ino} "
    assert held in Path("/proc/locks").read_text()
    daemon.end(signal.SIGKILL)
    eventually(lambda: held not in Path("/proc/locks").read_text())
    assert engine.load(KEYS) == 0
    assert arenas() == mapped != set()
    daemon.start()
    eventually(lambda: engine.load(KEYS) == 20)
    assert arenas() == mapped


@pytest.mark.parametrize("end", ["stop", "memfd", "removed", "close"])
def test_an_arena_that_is_gone_is_let_go(start_daemon, start_engine, arenas, end):
    daemon = start_daemon("--backing", "memfd" if end == "memfd" else "shm")
    engine = start_engine(daemon.socket)
    assert arenas()
    daemon.end(signal.SIGTERM if end == "stop" else signal.SIGKILL)
    eventually(lambda: not engine.client.connected)
    if end == "removed":
        daemon.clean_up()
    elif end == "close":
        engine.client.close()
    eventually(lambda: not arenas())


@as_root
def test_an_arena_in_a_container_that_has_ended_is_let_go(
    start_daemon, start_engine, arenas, monkeypatch
):
    """Its name is never removed: the whole of that /dev/shm goes, once nobody uses it."""
    monkeypatch.setattr("ucmd.ipc.wire.arena_mapping._UNSEEN_SECONDS", 0.2)
    daemon = start_daemon(prefix=after("mount -t tmpfs tmpfs /dev/shm", "--mount"))
    start_engine(daemon.socket)
    assert arenas()
    daemon.end(signal.SIGKILL)
    eventually(lambda: not arenas())


def _fork_while_detached(pipe, socket):
    client = Client(socket, required=True)
    pipe.send(("value", None))
    eventually(lambda: not client.connected)
    if (child := os.fork()) == 0:
        os._exit(len(_uses_of_arenas()))
    return bool(_uses_of_arenas()), os.waitpid(child, 0)[1]


def test_a_forked_child_does_not_keep_the_arena(daemon, start_child):
    parent = start_child(_fork_while_detached, daemon.socket)
    parent.receive()
    daemon.end(signal.SIGKILL)
    assert parent.receive() == (True, 0)
