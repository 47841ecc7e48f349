"""Engines that split one model in different ways share its blocks."""

import dataclasses
import threading

import numpy as np
import pytest

from support import stores
from support.daemon import eventually
from support.engine import prompt
from support.splits import HND, Model, check_every_pairing
from ucmd import Client, Namespace, Slice, block_layout
from ucmd.ipc.client.namespace import family_digest, native_spec

SIZES = [(1, 1), (2, 1), (3, 1), (4, 1), (8, 1), (1, 2), (2, 2)]


def test_every_pairing_of_sizes_loads_the_right_bytes(start_daemon):
    with Client(start_daemon("--page-size", "4K").socket, timeout=10) as client:
        for seed in range(24):
            assert check_every_pairing(client, SIZES, seed) == len(SIZES) ** 2


def test_a_prefix_that_changes_hands_is_stored_once(daemon, start_split):
    engines = [start_split(daemon, *size) for size in ((1, 1), (4, 1), (2, 2))]
    keys = prompt(1, 12)
    for end in range(1, 13):
        assert engines[end % 3].store(keys[:end]) == end
    assert daemon.dram()["payload_bytes"] == 12 * Model().block_bytes
    assert [(each.peek(keys), each.load(keys)) for each in engines] == [(12, 12)] * 3
    assert len({space["family"] for space in daemon.stats()["namespaces"]}) == 1


def test_the_first_split_to_finish_a_block_keeps_it(daemon, start_split):
    two, four = start_split(daemon, 2), start_split(daemon, 4)
    keys, shards = prompt(1, 4), list(four.ranks)
    two.store(keys, list(two.ranks)[:1])
    four.store(keys, shards[2:])  # Between them they have every head, but neither has all.
    assert (two.peek(keys), four.peek(keys)) == (0, 0)
    four.store(keys, shards[:2])
    assert daemon.dram()["payload_bytes"] == 4 * Model().block_bytes
    assert two.store(keys) == 4
    assert daemon.dram()["payload_bytes"] == 4 * Model().block_bytes
    assert (two.load(keys), four.load(keys)) == (4, 4)


def test_splits_that_race_under_eviction_never_load_wrong_bytes(start_daemon, start_split, drive):
    daemon = start_daemon("--ssd", f"{drive}:8M", "--page-size", "4K", dram="2M")
    engines, loaded = [start_split(daemon, *size) for size in SIZES[:4] + SIZES[-1:]], []

    def work(engine, seed):
        random = np.random.default_rng(seed)
        total = 0
        for done in range(3000):
            if done >= 60 and total > 100:  # How soon it has hits depends on the drive's speed.
                break
            keys = prompt(int(random.integers(40)), int(random.integers(1, 16)))
            total += engine.load(keys, layer_wise=random.random() < 0.3)
            engine.store(keys)
        loaded.append(total)

    threads = [threading.Thread(target=work, args=(e, n)) for n, e in enumerate(engines)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(loaded) == len(engines)
    assert min(loaded) > 100
    daemon.flush()
    eventually(lambda: daemon.dram()["held_bytes"] == 0)


@pytest.mark.parametrize(
    "other",
    [
        {"name": "split@2"},
        {"model": Model(width=64)},
        {"model": Model(heads=8)},
        {"model": Model(layers=2)},
        {"model": Model(windows=(3,))},
    ],
    ids=str,
)
def test_another_model_shares_nothing(daemon, start_split, other):
    assert start_split(daemon, 2).store(keys := prompt(1, 3)) == 3
    engine = start_split(daemon, 4, **other)
    assert (engine.peek(keys), engine.load(keys)) == (0, 0)


def test_a_private_namespace_has_no_family(daemon, start_split):
    name = "split@private:" + "0123456789abcdef"
    assert start_split(daemon, 2, name=name).store(keys := prompt(1, 3)) == 3
    assert start_split(daemon, 4, name=name).peek(keys) == 0


def test_shards_of_equal_shapes_and_other_slices_are_not_confused(daemon):
    def open_as(client, starts):
        tensors = {name: [np.zeros((2, 1, 64), np.uint8)] for name in starts}
        layouts = {
            name: [block_layout(own, [Slice("keys", own[0], 1, starts[name])])]
            for name, own in tensors.items()
        }
        space = Namespace("model@1", 16, layouts)
        return {name: (client.open(space, own, name), own[0]) for name, own in tensors.items()}

    with Client(daemon.socket) as client:
        keys = prompt(1, 1)
        for value, (kv, tensor) in enumerate(open_as(client, {"a": 0, "b": 1}).values(), 1):
            tensor[:] = value
            kv.store(keys, [0]).wait()
        for value, (kv, tensor) in zip(
            (2, 1), open_as(client, {"a": 1, "b": 0}).values(), strict=True
        ):
            assert kv.load(keys, [0]).wait() == 1
            assert (tensor[0] == value).all()


def test_slices_may_be_parts_of_a_padded_page(daemon):
    """As a recurrent state is: rows with a split part and a replicated one, and then a matrix."""
    random = np.random.default_rng(0)
    whole = [random.integers(1, 255, shape, np.uint8) for shape in ((3, 12), (3, 5), (4, 7))]

    def ranks_of(client, size):
        ranks, width, heads = {}, 12 // size, 4 // size
        for rank in range(size):
            page = np.zeros((2, 100 + 3 * size), np.uint8)
            rows = page[:, : 3 * (width + 5)].reshape(2, 3, -1)
            matrix = page[:, 3 * (width + 5) :][:, : 7 * heads].reshape(2, heads, 7)
            slices = [
                Slice("split", rows[:, :, :width], 2, rank * width),
                Slice("replicated", rows[:, :, width:]),
                Slice("matrix", matrix, 1, rank * heads),
            ]
            own = whole[0][:, rank * width :][:, :width], whole[1], whole[2][rank * heads :][:heads]
            ranks[str(rank)] = page, slices, own
        layouts = {name: [block_layout([page], each)] for name, (page, each, _) in ranks.items()}
        space = Namespace("model@1", 16, layouts)
        return [
            (client.open(space, [page], name), list(zip(slices, own, strict=True)))
            for name, (page, slices, own) in ranks.items()
        ]

    with Client(daemon.socket) as client:
        for writer in (1, 2, 4):
            for kv, parts in ranks_of(client, writer):
                for each, own in parts:
                    each.view[0] = own
                kv.store(prompt(writer, 1), [0]).wait()
            for kv, parts in (each for size in (1, 2, 4) for each in ranks_of(client, size)):
                assert kv.load(prompt(writer, 1), [1]).wait() == 1
                assert all(np.array_equal(each.view[1], own) for each, own in parts)


def test_bad_slices_are_refused_with_their_cause():
    first, second = np.zeros((2, 4, 8), np.uint8), np.zeros((2, 4, 8), np.uint8)
    for slices, cause in [
        ([Slice("a", first, 1)], "tensor 1 has no slice"),
        ([Slice("a", first, 3)], "no dimension 3"),
        ([Slice("a", first, 1, -1)], "cannot start at -1"),
        ([Slice("a", first.copy())], "neither one of the tensors"),
        ([Slice("a", first[:, ::2], 1)], "not evenly spaced rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            block_layout([first, second], slices)
    sliced = block_layout([first], [Slice("a", first, 1)])
    with pytest.raises(ValueError, match="give them to all or none"):
        Namespace("m", 16, {"a": [sliced], "b": [block_layout([second])]})
    other = block_layout([second], [Slice("a", second, 2)])
    with pytest.raises(ValueError, match="differ in more than their split dimension"):
        family_digest(Namespace("m", 16, {"a": [sliced], "b": [other]}))


def test_another_split_hits_on_a_drive_and_after_a_restart(start_daemon, start_split, drive):
    daemon = start_daemon("--ssd", f"{drive}:64M")
    model, keys = Model(windows=(None, 2)), prompt(1, 10)
    writer = start_split(daemon, 2, 2, model)
    assert writer.store(keys) == 10
    writer.client.close()
    daemon.flush()
    daemon.crash_and_restart()
    reader = start_split(daemon, 4, 1, model, order=HND)
    assert reader.kv.locate(keys) == ["dram"] * 10
    assert reader.load(keys) == 10
    reader.client.close()

    daemon.end()
    daemon.start()
    reader = start_split(daemon, 1, 1, model)
    eventually(lambda: reader.kv.locate(keys) == ["ssd"] * 10)
    assert reader.load(keys) == 10
    assert reader.store(keys) == 10
    assert daemon.flush()["payload_bytes"] == 10 * model.block_bytes


@pytest.mark.parametrize("sibling_came_first", [False, True])
def test_what_was_stored_with_no_slices_joins_its_family(
    start_daemon, start_split, drive, sibling_came_first
):
    """So a shim can declare slices, and keep the blocks that its last release stored."""
    daemon = start_daemon("--ssd", f"{drive}:64M")
    old, sibling = start_split(daemon, 2), start_split(daemon, 4)
    sliced = dataclasses.replace(old.namespace, layout_facts={"ranks": "2"})
    unsliced = {name: [own[0]._replace(slices=())] for name, own in sliced.shards.items()}
    old.open(Namespace(sliced.model, 16, unsliced, facts={"ranks": "2"}))
    keys = prompt(1, 12)
    assert old.store(keys) == 12
    daemon.flush()
    if sibling_came_first:
        assert sibling.store(keys[:4]) == 4
        daemon.flush()
        assert sibling.peek(keys) == 4

    upgraded = start_split(daemon, 2)
    upgraded.open(sliced)
    assert (upgraded.load(keys), sibling.load(keys), old.load(keys)) == (12, 12, 12)
    assert daemon.dram()["payload_bytes"] == 12 * Model().block_bytes
    assert daemon.flush()["payload_bytes"] == 12 * Model().block_bytes
    for each in (old, sibling, upgraded):
        each.client.close()
    daemon.end()
    daemon.start()
    engine = start_split(daemon, 1)
    eventually(lambda: engine.peek(keys) == 12)
    assert engine.load(keys) == 12


def test_a_pin_and_a_purge_cover_the_family(daemon, start_split):
    two, four = start_split(daemon, 2), start_split(daemon, 4)
    assert two.store(keys := prompt(1, 4)) == 4
    assert four.kv.pin(keys, 60) == 4
    assert two.kv.unpin(keys)
    idle = next(each for each in daemon.stats()["namespaces"] if not each["entries"])
    purged = daemon.ctl("purge", idle["digest"], "--yes")
    assert purged.stdout.count("Purged split@1") == 2, purged.stderr
    assert (two.peek(keys), four.peek(keys)) == (0, 0)


def test_a_purge_covers_a_split_that_only_an_absent_drive_has(start_daemon, start_split, drive):
    daemon = start_daemon("--ssd", f"{drive}:64M")
    writer, keys = start_split(daemon, 2), prompt(1, 4)
    writer.store(keys)
    writer.client.close()
    daemon.flush()
    daemon.end()
    daemon.start()
    reader = start_split(daemon, 4)
    eventually(lambda: reader.kv.locate(keys) == ["ssd"] * 4)
    drive.rename(away := drive.with_name("away"))
    drive.touch()  # So that it cannot be opened again.
    for worker in daemon.workers():
        worker.kill()
    eventually(lambda: len(daemon.stats()["namespaces"]) == 1)
    assert daemon.ctl("purge", "split@1", "--yes").returncode == 1
    drive.unlink()
    away.rename(drive)
    eventually(lambda: daemon.ssd()["drives"][0]["state"] == "serving", 30)
    assert reader.peek(keys) == 0


def test_doctor_compares_only_namespaces_that_share_nothing(daemon, start_split):
    def findings():
        return " ".join(daemon.ctl("doctor").stdout.split())

    two, four = start_split(daemon, 2), start_split(daemon, 4)
    two.store(keys := prompt(1, 4))
    assert four.peek(keys) == 4
    assert "share nothing." not in findings()
    four.open(dataclasses.replace(four.namespace, facts={"dtype": "fp8"}))
    assert four.peek(keys) == 0
    assert "share nothing." in findings()
    assert "shards" not in findings()


def test_hosts_of_different_splits_share_through_a_store(start_daemon, start_split, directory):
    url = stores.Directory(directory).start().url
    stores.check_splits_share(start_daemon, start_split, url)


def test_the_description_of_a_family_is_a_stored_format(daemon, start_split):
    """Other hosts and later releases must come to the same digests from it."""
    spec = native_spec(start_split(daemon, 2).namespace)
    assert spec.description.splitlines()[1] == (
        b'["d578ee27da91e41d8aa9e896f01d774a",'
        b"0,0,0,4,0,4096,16,128,256,0,2,0,1,0,4,0,4096,16,128,256,2,4]"
    )
