"""A client that breaks the protocol is dropped, alone, with a reason."""

import contextlib
import fcntl
import mmap
import os
import random
import socket
import struct

import msgpack
import pytest

from support.daemon import eventually
from support.engine import prompt
from ucmd import _native
from ucmd.ipc import control

# The layout of csrc/ipc/ring.h and protocol.h.
RING_DATA, RING_BYTES = 256, 256 << 10
REQUEST = struct.Struct("<IIQHHHHII16s16s64s")
OPEN, KEYS, MATCH, RENEW, DROP_HOLD, ACQUIRE, RESERVE, COMMIT, RELEASE = range(1, 10)
NAMESPACE = bytes(16) + struct.pack("<IIII", 1, 1, 0, 5000) + b"\xff not JSON"


def request(op, body=b"", space=0, id=1, group=0, shard=0, flags=1, pool=0, rest=bytes(96)):
    hints = rest[:16], rest[16:32], rest[32:]
    return REQUEST.pack(op, space, id, group, shard, flags, pool, 0, 1 << 20, *hints) + body


class RawClient:
    def __init__(self, path):
        self.connection = control.connect([path], 10)
        self.descriptors = []
        control.call(self.connection, "attach", self.descriptors)
        _, rings, self._doorbell, lock = self.descriptors
        fcntl.lockf(lock, fcntl.LOCK_EX)
        control.call(self.connection, "locked")
        self.rings = mmap.mmap(rings, _native.RINGS_BYTES)
        self._written = 0

    def send(self, *messages):
        framed = b"".join(struct.pack("<I", len(each)) + each for each in messages)
        start = RING_DATA + self._written
        self.rings[start : start + len(framed)] = framed
        self.publish(self._written + len(framed))

    def publish(self, position):
        self._written = position
        self.rings[:4] = struct.pack("<I", position)
        os.eventfd_write(self._doorbell, 1)

    def reason(self):
        return control.receive(self.connection)["error"]

    def close(self):
        self.connection.close()
        self.rings.close()
        control.close_all(self.descriptors)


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
        ([request(77)], "unknown operation 77"),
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


def test_random_requests(daemon, bystander):
    chance = random.Random(7)
    keys = [chance.randbytes(16) for _ in range(12)]
    hybrid = bytes([1] * 16) + struct.pack("<8I", 2, 2, 0, 5000, 70_000, 2, 0, 100)
    for _ in range(150):
        messages, grants = [request(OPEN, NAMESPACE), request(OPEN, hybrid)], []
        for number in range(60):
            op = chance.choice([KEYS, MATCH, RENEW, DROP_HOLD, ACQUIRE, RESERVE, RESERVE, RELEASE])
            if grants and chance.random() < 0.3:
                op, number = chance.choice([COMMIT, RELEASE]), grants.pop()
            elif op == RESERVE:
                grants.append(number)
            space = chance.randrange(2)
            group, shard = chance.choice([(0, 0), (0, 1), (1, 1)]) if space else (0, 0)
            body = b"".join(chance.choices(keys, k=chance.randint(1, 9)))
            rest = chance.choice(keys) + chance.randbytes(80)
            fields = (space, number, group, shard, chance.randrange(32), chance.randrange(32))
            message = bytearray(request(op, body, *fields, rest))
            if chance.random() < 0.02:
                message[chance.randrange(32)] = chance.randrange(256)
            messages.append(bytes(message))
        with contextlib.closing(RawClient(daemon.socket)) as client:
            client.send(*messages, request(77))
            client.connection.close()
            eventually(lambda: client.rings[-128] == 1)
    assert daemon.stats()["traffic"]["stored_blocks"] > 40


def _framed(value):
    body = msgpack.packb(value)
    return struct.pack("<I", len(body)) + body


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
        (b"\1\0\0\0\xc1", "not msgpack"),
        (_framed([1, 2]), "not a map"),
        (_framed({"protocol": 999, "op": "attach"}), "speaks protocol 999, and the daemon 1"),
        (_framed({"protocol": 1, "op": "\x1b[2J"}), r"unknown operation '\x1b[2J'"),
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
