"""Releases that share a protocol version work together, and the others say why they cannot."""

import contextlib
import gc
import json
import mmap
import os
import socket
import struct
import threading
import time

import pytest

from support import raw_client as raw
from support.daemon import UCMCTL, eventually, run
from support.engine import prompt
from ucmd import _native
from ucmd.ipc.wire import control

LATER_FIELDS = b"\xee" * 24
UNKNOWN_FLAG, UNKNOWN_OP = 1 << 15, 77


@pytest.fixture
def listener(directory, cleanups):
    listener = cleanups.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(directory / "other.sock"))
    listener.listen()
    return listener


def test_the_daemon_serves_a_client_of_another_release(daemon, cleanups):
    client = raw.RawClient(daemon.socket, features=["teleport", "close"], colour="red")
    cleanups.callback(client.close)
    assert client.offer["features"] == ["close"]

    def call(op, body=b"", header=lambda known: known + LATER_FIELDS, **fields):
        known, body = raw.split(raw.request(op, body, flags=1 | UNKNOWN_FLAG, **fields))
        client.send(raw.join(header(known), body))
        return raw.REPLY.unpack(raw.split(client.receive())[0])[:2]

    keys = os.urandom(3 * 16)
    call(raw.OPEN, raw.NAMESPACE)
    assert call(UNKNOWN_OP, b"anything") == (raw.UNSUPPORTED, 0)
    client.send(raw.request(UNKNOWN_OP, flags=raw.NO_REPLY))
    assert call(raw.RESERVE, keys)[1] == call(raw.COMMIT)[1] == 3
    assert call(raw.MATCH, keys, id=0)[1] == 3
    # An earlier client lacks the last fields, such as a lookup's limit.
    assert call(raw.MATCH, keys, id=0, header=lambda known: known[:24])[1] == 3


class LaterDaemon:
    """Stands between a client and a real daemon, and adds to all that the daemon says."""

    def __init__(self, listener, daemon, cleanups):
        self.operations = set()
        self._cleanups = contextlib.ExitStack()
        self._stop = threading.Event()
        thread = threading.Thread(target=self._serve, args=(listener, daemon))
        thread.start()
        cleanups.push(self._cleanups)
        cleanups.callback(thread.join)
        cleanups.callback(self._stop.set)

    def _serve(self, listener, daemon):
        client = self._cleanups.enter_context(listener.accept()[0])
        real = self._cleanups.enter_context(control.connect([daemon.socket], 10))
        descriptors = [_native.create_sealed_memfd("rings", _native.RINGS_BYTES)]
        self._cleanups.callback(control.close_all, descriptors)
        control.send(real, control.receive(client))
        offer = control.receive(real, descriptors=descriptors)
        rings, arena, real_rings, doorbell, lock = descriptors
        offer |= {"features": ["teleport"], "colour": "red"}
        control.send(client, offer, [arena, rings, doorbell, lock, doorbell])
        control.send(real, control.receive(client))
        welcome = control.receive(real)
        near, far = (mmap.mmap(each, _native.RINGS_BYTES) for each in (rings, real_rings))
        near[raw.HUNG_UP :] = far[raw.HUNG_UP :].rstrip(b"\0").ljust(512, b"\0") + b"\xee" * 512
        control.send(client, welcome | {"colour": "red"})
        control.send(client, {"notice": "weather"})

        requests = raw.Ring(near, 0), raw.Ring(far, 0)
        replies = raw.Ring(far, 1), raw.Ring(near, 1)
        while not self._stop.wait(0.001):
            if message := requests[0].pop():
                self.operations.add(struct.unpack_from("<I", raw.split(message)[0])[0])
                requests[1].push(message)
                os.eventfd_write(doorbell, 1)
            if message := replies[0].pop():
                header, body = raw.split(message)
                replies[1].push(raw.join(header + LATER_FIELDS, body))


def test_a_client_uses_a_daemon_of_another_release(daemon, listener, start_engine, cleanups):
    later = LaterDaemon(listener, daemon, cleanups)
    engine = start_engine(listener.getsockname(), model=f"m@private:{'a' * 16}", timeout=10)
    keys = prompt(1, 20)
    assert engine.store(keys) == engine.kv.lookup(keys) == engine.load(keys) == 20
    assert not engine.client.faults

    engine.kv = None
    gc.collect()
    time.sleep(1.5)  # By now it would have closed the namespace, had this daemon that feature.
    assert raw.OPEN in later.operations
    assert raw.CLOSE not in later.operations


def test_a_client_of_another_version_is_logged_once_and_doctor_names_it(daemon):
    for _ in range(5):
        with control.connect([daemon.socket], 10) as connection:
            control.send(connection, {"protocol": 2, "op": "attach"})
            assert "install the same release" in control.receive(connection)["error"]
    assert daemon.log().count("speaks protocol 2") == 1
    result = daemon.ctl("doctor", "--json")
    (finding,) = (each for each in json.loads(result.stdout) if each["level"] == "error")
    assert f"pid {os.getpid()}" in finding["text"]
    assert "restart" in finding["fix"]


def test_a_daemon_of_another_version_is_logged_once_and_left_alone(
    listener, start_engine, start_daemon, caplog
):
    path, asked = listener.getsockname(), []

    def refuse():
        with contextlib.suppress(OSError):
            while len(asked) < 100:
                with listener.accept()[0] as connection:
                    asked.append(control.receive(connection)["op"])
                    control.send(connection, {"error": "the client speaks protocol 3, and..."})

    threading.Thread(target=refuse, daemon=True).start()
    engine = start_engine(path)
    assert engine.store(prompt(1, 2)) == 0
    doctor = run([*UCMCTL, "doctor", "--json", "--socket", path])
    assert "Upgrade the older" in json.loads(doctor.stdout)[0]["fix"]
    assert asked == ["attach", "stats"]
    (line,) = caplog.messages
    assert "speaks protocol" in line

    listener.shutdown(socket.SHUT_RDWR)
    listener.close()
    start_daemon(socket=path)
    eventually(lambda: engine.store(prompt(1, 2)) == 2)


def _models(daemon):
    spaces = control.ask(daemon.socket, "namespaces")["namespaces"]
    return [space["model"].partition("@")[0] for space in spaces]


def test_a_client_keeps_open_the_namespaces_that_it_can_still_use(daemon, start_engine):
    engine, keys = start_engine(daemon.socket, model=f"kept@private:{'a' * 16}"), prompt(1, 4)
    dropped = engine.client.register(f"dropped@private:{'b' * 16}", engine.pool.tensors)
    assert engine.store(keys) == dropped.store(keys, range(4)).wait() == 4
    del dropped
    eventually(lambda: _models(daemon) == ["kept"], 20)
    assert engine.load(keys) == 4


def test_a_client_opens_its_namespaces_as_soon_as_it_reconnects(daemon, start_engine):
    engine = start_engine(daemon.socket, model="idle@1")
    assert engine.store(prompt(1, 4)) == 4
    daemon.end()
    daemon.start()
    eventually(lambda: _models(daemon) == ["idle"])
