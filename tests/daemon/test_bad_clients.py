"""A client that breaks the protocol is dropped, alone, with a reason."""

import contextlib
import os
import random
import socket
import struct

import msgpack
import pytest

from support.daemon import eventually
from support.engine import prompt
from support.raw_client import (
    COMMIT,
    MATCH,
    NAMESPACE,
    OPEN,
    RESERVE,
    RING_BYTES,
    RawClient,
    join,
    request,
)
from ucmd.ipc.wire import control


@pytest.fixture
def bystander(daemon, start_engine):
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 20))
    yield
    assert engine.load(prompt(1, 20)) == engine.store(prompt(2, 20)) == 20
    assert engine.client.faults == {}
    eventually(lambda: len(daemon.stats()["clients"]) == 1)
    assert daemon.dram()["held_bytes"] == 0


@pytest.fixture
def raw(daemon, bystander):
    with contextlib.closing(RawClient(daemon.socket)) as client:
        yield client


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([b"\1"], "cut short"),
        ([request(OPEN)[:100]], "cut short"),
        ([join(bytes(20), b"")], "header has an impossible size"),
        ([request(MATCH, bytes(16))], "not open"),
        ([request(OPEN, bytes(24))], "impossible number of groups"),
        ([request(OPEN, NAMESPACE), request(MATCH, bytes(17))], "inside an element"),
        ([request(OPEN, NAMESPACE), request(RESERVE, bytes(16), shard=1)], "no such group"),
        ([request(OPEN, NAMESPACE), *[request(RESERVE, bytes(16))] * 2], "grant id is in use"),
        ([request(COMMIT)], "no such grant"),
    ],
)
def test_a_bad_request_on_the_ring(daemon, raw, messages, reason):
    raw.send(*messages)
    assert reason in raw.reason()
    assert reason in daemon.log()
    assert daemon.ctl("stats").returncode == 0


def test_garbage_all_over_the_rings(raw):
    raw.rings[4:] = random.Random(1).randbytes(len(raw.rings) - 4)
    raw.publish(RING_BYTES + 1)
    assert "out of range" in raw.reason()


def test_garbage_on_the_socket_after_attaching(raw):
    raw.connection.sendall(b"x")
    assert "wrote to its socket" in raw.reason()


def test_a_client_that_hangs_up_keeps_its_pages_until_its_lock_drops(daemon, raw):
    raw.send(request(OPEN, NAMESPACE), request(RESERVE, bytes(16)))
    held = eventually(lambda: daemon.dram()["held_bytes"])
    raw.connection.close()
    with pytest.raises(AssertionError):
        eventually(lambda: daemon.dram()["held_bytes"] != held, 0.7)


def test_a_client_cannot_shrink_its_rings_under_the_daemon(raw):
    with pytest.raises(PermissionError):
        os.ftruncate(raw.descriptors[1], 0)


def _framed(value):
    body = msgpack.packb(value)
    return struct.pack("<I", len(body)) + body


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
        (b"\1\0\0\0\xc1", "not msgpack"),
        (_framed([1, 2]), "not a map"),
        (_framed({"protocol": 999, "op": "attach"}), "speaks protocol 999, and the daemon 3"),
        (_framed({"protocol": 3, "op": "\x1b[2J"}), r"unknown operation '\x1b[2J'"),
        (_framed({"protocol": 3, "op": "attach", "features": 7}), "features are not a list"),
    ],
)
def test_a_bad_first_message(daemon, bystander, data, reason):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(daemon.socket))
        connection.sendall(data)
        assert reason in control.receive(connection)["error"]
    assert reason in daemon.log()


def test_a_client_that_does_not_take_its_lock_is_not_served(daemon, bystander):
    with control.connect([daemon.socket], 10) as connection:
        control.call(connection, "attach")
        with pytest.raises(control.DaemonUnavailable, match="did not take its lock"):
            control.call(connection, "locked")
