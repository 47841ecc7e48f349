"""Feeds mutated input to each decoder. Fails on a crash, a hang or a wrong byte."""

import argparse
import collections
import contextlib
import faulthandler
import random
import signal
import socket
import struct
import tempfile
import time
from pathlib import Path

import lmdb
import msgpack

from support import raw_client as raw
from support.daemon import Daemon, eventually
from support.engine import Engine, prompt
from support.stores import Directory
from ucmd import _native
from ucmd.backends.entry import Entry
from ucmd.backends.shared import record_format as records
from ucmd.ipc.wire import control

_PAGE_BYTES, _PAGES = 4096, 1024
_EDGES = [0, 1, 255, 256, 2**15, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1]
_HANG_SECONDS = 120


def mutated(chance, data, start=0):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at, way = chance.randrange(start, len(data)), chance.random()
        if way < 0.4:
            data[at] ^= 1 << chance.randrange(8)
        elif way < 0.8:
            data[at & ~3 : (at & ~3) + 4] = struct.pack("<I", chance.choice(_EDGES))
        else:
            piece = data[(source := chance.randrange(len(data))) : source + chance.choice([4, 80])]
            data[at : at + len(piece)] = piece
    return bytes(data)


def cut_or_mutated(chance, data):
    return data[: chance.randrange(len(data))] if chance.random() < 0.1 else mutated(chance, data)


@contextlib.contextmanager
def watched_daemon(directory):
    """It has every tier, and a bystander whose blocks must come through."""
    flags = f"--ssd={directory}:4M", f"--store={Directory(directory).start().url}", "--quota=a:9%"
    daemon = Daemon(directory / "ucmd.sock", ["--dram=16M", *flags])
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.clean_up)
        bystander = Engine(daemon.start().socket, timeout=30)
        stack.callback(bystander.client.close)
        yield daemon
        assert bystander.store(prompt(1, 20), essential=True) == bystander.load(prompt(1, 20)) == 20
        eventually(lambda: len(daemon.stats()["clients"]) == 1, 30)
        eventually(lambda: daemon.dram()["held_bytes"] == 0, 30)


def fuzz_rings(chance, directory):
    keys = [chance.randbytes(16) for _ in range(40)]
    hybrid = bytes([1] * 16) + struct.pack("<8I", 2, 2, 0, 5000, 70_000, 2, 0, 100)
    sibling = bytes([2] * 16) + struct.pack("<8I", 2, 2, 0, 9000, 4096, 2, 0, 100)
    description = b'{"block_tokens":9,"format":1,"model":"a"}\n["%s",0]' % (b"a" * 32)
    specs = raw.NAMESPACE, hybrid + description, sibling + description
    with watched_daemon(directory) as daemon:
        while (yield "served"):
            messages, grants = [raw.request(raw.OPEN, each) for each in specs], []
            for number in range(60):
                op = chance.choice(
                    [*range(raw.KEYS, raw.COMMIT), raw.RESERVE, raw.RELEASE, raw.END] * 9
                    + [raw.CLOSE, raw.SLICES, 77]
                )
                if grants and chance.random() < 0.3:
                    op, number = chance.choice([raw.COMMIT, raw.RELEASE]), grants.pop()
                elif op in (raw.RESERVE, raw.ACQUIRE):
                    grants.append(number)
                space = chance.randrange(3)
                group, shard = chance.choice([(0, 0), (0, 1), (1, 1)]) if space else (0, 0)
                body = b"".join(chance.choices(keys, k=chance.randint(1, 9)))
                rest = struct.pack("<4I", *chance.choices([0, 0, 2, 9, 1 << 31], k=4))
                rest += b"".join(chance.choices(keys, k=2))
                rest += struct.pack("<4I", *chance.choices([0, 0, 3, (1 << 32) - 1], k=4))
                rest += chance.randbytes(64) + bytes(40) + chance.choice(specs)[:16]
                rest += chance.choice([0, 0, 0, 2, 2, 3]).to_bytes(32, "little")
                fields = space, number, group, shard, chance.randrange(2048), chance.randrange(32)
                messages.append(raw.request(op, body, *fields, rest))
            at = chance.randrange(len(messages))
            messages[at] = cut_or_mutated(chance, messages[at])
            with contextlib.closing(raw.RawClient(daemon.socket)) as client:
                client.send(*messages, b"\1")
                eventually(lambda: client.rings[raw.HUNG_UP] == 1, 30)  # The daemon has hung up.
        assert daemon.stats()["traffic"]["stored_blocks"] > 0


def fuzz_control(chance, directory):
    ops = "ping", "stats", "purge", "gpu", "attach", "flush"
    values = None, True, -1, 2**64 - 1, 1.5, "", "x" * 999, b"k" * 16, [b"k" * 16], [[]], {"a": {}}
    with watched_daemon(directory) as daemon:
        while (yield "served"):
            message = {"protocol": _native.PROTOCOL_VERSION, "op": chance.choice(ops)}
            for key in chance.sample(
                ["protocol", "op", "namespaces", "namespaces", "token", "features"], 2
            ):
                message[key] = chance.choice(values)
            body = msgpack.packb(message)
            data = struct.pack("<I", len(body)) + body
            connection = control.connect([daemon.socket], 30)
            with connection, contextlib.suppress(ConnectionError):
                connection.sendall(chance.choice([data, cut_or_mutated(chance, data)]))
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(1 << 16):
                    pass


def _stored(directory):
    """A real table and a real index, with two namespaces and fragmented entries."""
    flags = f"--dram={_PAGES * _PAGE_BYTES}", f"--page-size={_PAGE_BYTES}", f"--ssd={directory}:4M"
    daemon = Daemon(directory / "ucmd.sock", [*flags, "--policy=lru"]).start()
    small, large = (Engine(daemon.socket, 64, size, timeout=30) for size in (64, 50_000))
    for seed in range(20):
        small.store(prompt(seed, 64))
        large.store(prompt(seed, 2))
    small.kv.pin(prompt(19, 8), 3600)
    daemon.flush()
    daemon.end(signal.SIGUSR1)
    table = next(path for path in daemon.segments() if path.name.endswith("table")).read_bytes()
    for engine in (small, large):
        engine.client.close()
    daemon.clean_up()
    with lmdb.open(str(directory / "ucmd.index"), subdir=False, lock=False) as index:
        return table.rstrip(b"\0"), list(index.begin().cursor())


def _tier(file, **options):
    return _native.TierOptions(file.fileno(), _PAGES, _PAGE_BYTES, "adaptive", **options)


def _settings(below):
    return _native.CacheSettings(1, False, below, 0.25, 0)


def _empties(rings):
    rings.begin_purge(b"".join(space["digest"] for space in rings.namespaces()[0]), [])
    rings.evict_purged(True, 0)
    return rings.stats()["tiers"][0]["used_bytes"] == 0


def fuzz_table(chance, directory):
    table, outcome = _stored(directory)[0], None
    while (yield outcome):
        with open(_native.create_memfd("table"), "wb", buffering=0) as file:
            file.write(mutated(chance, table, chance.choice([64, 4096, 4096])))
            rings = _native.RingServer(
                _tier(file), 1, _settings(_native.TieringOptions(None, 0, 0, 0))
            )
            try:
                rings.adopt(chance.randrange(1 << 16))
            except RuntimeError:
                outcome = "refused"
                continue
            rings.narrow_adoption(0)
            assert _empties(rings)
            outcome = "adopted"


def fuzz_index(chance, directory):
    rows, outcome = _stored(directory)[1], None
    while (yield outcome):
        damaged = list(rows)
        for at in chance.sample(range(len(rows)), 20):
            key, value = rows[at]
            damaged[at] = (
                chance.choice([key, key, mutated(chance, key)]),
                cut_or_mutated(chance, value),
            )
        with (
            open(_native.create_memfd("a"), "wb") as dram,
            open(_native.create_memfd("b"), "wb") as lower,
        ):
            below = _native.TieringOptions(_tier(lower, volumes=[_PAGES]), _PAGES, 0, 0)
            rings = _native.RingServer(_tier(dram), 1, _settings(below))
            rings.restore(0, damaged)
            rings.end_restore(0)
            outcome = "restored" if rings.drives_stats()["blocks"] else "emptied"
            assert _empties(rings)
            assert rings.drives_stats()["used_bytes"] == 0


def fuzz_records(chance, directory):
    outcome = None
    while (yield outcome):
        data = bytes(chance.choices(range(chance.choice([4, 256])), k=chance.randint(1, 3000)))
        entry = Entry(b"s" * 16, b"k" * 16, bytes(16), 0, 0, len(data))
        record = cut_or_mutated(chance, b"".join(records.seal(entry, [memoryview(data)], True)))
        room = memoryview(bytearray(record.ljust(records.HEADER_BYTES + len(data), b"\0")))
        header, pages = room[: records.HEADER_BYTES], room[records.HEADER_BYTES :][: len(data)]
        outcome = "accepted" if records.unseal(entry, header, [pages], len(record)) else "refused"
        assert outcome == "refused" or pages == data


TARGETS = {name[5:]: target for name, target in list(globals().items()) if name.startswith("fuzz_")}


def run(name, seed, cases, seconds):
    """Counts the outcomes, until either bound is reached."""
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory(prefix="ucmd-fuzz-") as directory:
        target = TARGETS[name](random.Random(seed), Path(directory))
        next(target)
        deadline = time.monotonic() + seconds
        while outcomes.total() < cases and time.monotonic() < deadline:
            outcomes[target.send(True)] += 1
        with contextlib.suppress(StopIteration):
            target.send(False)
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for each in TARGETS:
        faulthandler.dump_traceback_later(options.seconds + _HANG_SECONDS, exit=True)
        print(each, dict(run(each, options.seed, 1 << 30, options.seconds)), flush=True)
