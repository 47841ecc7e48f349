"""The daemon's feed of changes, and an engine's record of what its routers know."""

import pytest

from support.daemon import eventually
from support.engine import prompt
from ucmd import _native, block_hashes
from ucmd.engine_shims.common.events import view
from ucmd.engine_shims.common.events.view import Chain, View
from ucmd.ipc.client.keys import BlockHashes
from ucmd.ipc.client.namespace import native_spec
from ucmd.ipc.wire import control

MEDIUMS = {_native.IN_DRAM: "CPU", _native.ON_SSD: "STORAGE"}


@pytest.fixture
def watch(cleanups):
    def start(daemon, digest):
        connection = cleanups.enter_context(control.connect([daemon.socket], 30))
        control.call(connection, "events", namespace=digest)

        def ask(keys=(), described=b""):
            return control.call(connection, "events", keys=b"".join(keys), described=described)

        return ask

    return start


def test_a_watcher_hears_only_of_its_namespace(daemon, start_engine, watch):
    engine, keys = start_engine(daemon.socket), prompt(1, 3)
    digest = native_spec(engine.kv.namespace).digest
    ours, peer, stranger = watch(daemon, digest), watch(daemon, digest), watch(daemon, bytes(16))
    assert engine.store(keys[:2]) == 2
    answer = ours(keys, b"tokens")
    assert list(BlockHashes(answer["changed"])) == list(keys[:2])
    assert (list(answer["tiers"]), answer["described"]) == ([1, 1, 0], [])
    assert (ours()["changed"], peer()["described"]) == (b"", [b"tokens"])
    assert stranger(keys) == {"changed": b"", "tiers": bytes(3), "described": []}
    with pytest.raises(control.DaemonUnavailable, match="keys must be bytes, in units of 16"):
        ours([b"short"])


def test_a_watcher_that_falls_behind_is_told_to_ask_about_everything(
    start_daemon, start_engine, watch
):
    daemon = start_daemon("--dram", "8M", "--page-size", "4K", "--policy", "lru")
    engine = start_engine(daemon.socket, blocks=1000, block_bytes=4096)
    ask = watch(daemon, native_spec(engine.kv.namespace).digest)
    for seed in range(40):
        assert engine.store(prompt(seed, 1000)) == 1000
    assert ask()["changed"] is None
    eventually(lambda: ask()["changed"] == b"")


def chain(first, blocks):
    tokens = list(range(first, first + 2 * blocks))
    event = {"block_hashes": tokens[::2], "parent_block_hash": None, "token_ids": tokens}
    return Chain(block_hashes(tokens, 2), event, True)


def found_in(record, tiers):
    return record.update((key, tiers) for key in record.take_unsure(10_000))


def test_a_chain_is_told_of_as_one_event_and_only_its_changes_follow():
    record, blocks = View(MEDIUMS), chain(0, 3)
    record.add(blocks)
    assert found_in(record, _native.IN_DRAM) == ({}, {"CPU": [blocks.event]})
    record.doubt(reversed(blocks.keys[1:]))
    tail = {"block_hashes": [2, 4], "parent_block_hash": 0, "token_ids": [2, 3, 4, 5]}
    assert found_in(record, _native.ON_SSD) == ({"CPU": [2, 4]}, {"STORAGE": [tail]})


def test_routers_believe_in_no_block_that_the_engine_has_had_to_forget(monkeypatch):
    monkeypatch.setattr(view, "_MOST_BYTES", 20_000)
    record, believed = View(MEDIUMS), set()
    for first in range(0, 2000, 20):
        record.add(chain(first, 10))
        changes = found_in(record, _native.IN_DRAM)
        believed -= set(changes.removed.get("CPU", ()))
        believed |= {block for run in changes.stored["CPU"] for block in run["block_hashes"]}
    assert believed > set(range(1980, 2000, 2))
    assert len(believed) < 100
    record.doubt_all()
    assert set(found_in(record, 0).removed["CPU"]) == believed
