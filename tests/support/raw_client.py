"""A client that writes its rings by hand."""

import fcntl
import mmap
import os
import struct

from support.daemon import eventually
from ucmd import _native
from ucmd.ipc.wire import control

# The layout of csrc/ipc/ring.h and protocol.h.
RING_DATA, RING_BYTES = 256, 256 << 10
HUNG_UP = 2 * (RING_DATA + RING_BYTES)
REPLY = struct.Struct("<IIQII")
NO_REPLY, UNSUPPORTED = 16, 4
REQUEST = struct.Struct("<IIQHHHHII16s16s16s16s64s")
OPEN, KEYS, MATCH, RENEW, DROP_HOLD, ACQUIRE, RESERVE, COMMIT, RELEASE, END, CLOSE = range(1, 12)
SLICES = 15
WHOLE = struct.pack("<II", 0, (1 << 32) - 1).ljust(128, b"\0")  # A lookup of all its keys.
NAMESPACE = bytes(16) + struct.pack("<IIII", 1, 1, 0, 5000) + b"\xff not JSON"


def join(header, body):
    return struct.pack("<Q", len(header)) + header + body


def split(message):
    end = 8 + struct.unpack_from("<Q", message)[0]
    return message[8:end], message[end:]


def request(op, body=b"", space=0, id=1, group=0, shard=0, flags=1, pool=0, rest=WHOLE):
    hints = rest[:16], rest[16:32], rest[32:48], rest[48:64], rest[64:]
    header = REQUEST.pack(op, space, id, group, shard, flags, pool, 0, 1 << 20, *hints)
    return join(header + rest[128:], body)


class Ring:
    """One end of the requests (0) or the replies (1). It never wraps."""

    def __init__(self, rings, number):
        self._rings, self._start = rings, number * (RING_DATA + RING_BYTES)
        self._position = 0

    def push(self, *messages):
        framed = b"".join(struct.pack("<I", len(each)) + each for each in messages)
        start = self._start + RING_DATA + self._position
        self._rings[start : start + len(framed)] = framed
        self.publish(self._position + len(framed))

    def publish(self, position):
        self._position = position
        memoryview(self._rings).cast("I")[self._start // 4] = position

    def pop(self):
        if memoryview(self._rings).cast("I")[self._start // 4] == self._position:
            return None
        start = self._start + RING_DATA + self._position + 4
        (length,) = struct.unpack_from("<I", self._rings, start - 4)
        self._position += 4 + length
        return self._rings[start : start + length]


class RawClient:
    def __init__(self, path, **hello):
        self.connection = control.connect([path], 10)
        self.descriptors = []
        self.offer = control.call(self.connection, "attach", self.descriptors, **hello)
        _, rings, self._doorbell, lock = self.descriptors
        fcntl.lockf(lock, fcntl.LOCK_EX)
        control.call(self.connection, "locked")
        self.rings = mmap.mmap(rings, _native.RINGS_BYTES)
        self._requests, self._replies = Ring(self.rings, 0), Ring(self.rings, 1)

    def send(self, *messages):
        self._requests.push(*messages)
        os.eventfd_write(self._doorbell, 1)

    def publish(self, position):
        self._requests.publish(position)
        os.eventfd_write(self._doorbell, 1)

    def receive(self):
        return eventually(self._replies.pop)

    def reason(self):
        return control.receive(self.connection)["error"]

    def close(self):
        self.connection.close()
        self.rings.close()
        control.close_all(self.descriptors)
