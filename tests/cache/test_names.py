"""The names and labels that travel beside a namespace's digest."""

import pickle
import shutil
import signal
from pathlib import Path

import pytest

from support.engine import Pool, prompt
from ucmd import Namespace

KEYS = prompt(1, 10)


@pytest.fixture
def serve(start_engine):
    def start(daemon, *names, model="model@1", labels=None, facts=None, **options):
        engine = start_engine(daemon.socket, **options)
        engine.kv = engine.client.register(
            model, engine.pool.tensors, names=names, labels=labels, facts=facts
        )
        return engine

    return start


def described(daemon):
    return [(space["names"], space["labels"]) for space in daemon.stats()["namespaces"]]


def test_engines_with_other_names_share_and_all_the_names_are_kept(daemon, serve):
    first = serve(daemon, "chat", 'org/"é"\n', labels={"dtype": "bfloat16"})
    second = serve(daemon, "staging", "chat")
    assert first.kv.namespace == second.kv.namespace
    assert pickle.loads(pickle.dumps(second.kv.namespace)).names == ("staging", "chat")
    assert first.store(KEYS) == second.load(KEYS) == serve(daemon).load(KEYS) == 10
    expected = [(["chat", 'org/"é"\n', "staging"], {"dtype": "bfloat16"})]
    assert described(daemon) == expected
    first.client.close()
    second.client.close()
    assert described(daemon.crash_and_restart()) == expected


def test_they_come_back_from_ssd(start_daemon, serve, drive):
    daemon = start_daemon("--ssd", f"{drive}:8M")
    serve(daemon, "chat", labels={"a": "1"}).store(KEYS)
    daemon.end()
    assert described(daemon.start()) == [(["chat"], {"a": "1"})]


def test_a_namespace_that_was_stored_without_names_gains_them(start_daemon, serve, directory):
    shutil.unpack_archive(Path(__file__).parents[1] / "samples" / "format-1.tar.xz", directory)
    daemon = start_daemon("--ssd", f"{directory}/ssd:1M")
    engine = serve(daemon, "chat", labels={"a": "1"}, block_bytes=5000)
    assert engine.load(prompt(1, 3)) == 3
    engine.client.close()
    for number in (signal.SIGUSR1, signal.SIGTERM):  # From the arena, and then from the SSD.
        daemon.end(number)
        assert (["chat"], {"a": "1"}) in described(daemon.start())


def test_they_are_bounded_and_never_stop_an_engine(daemon, serve):
    labels = {f"setting{number}": "x" * 10_000 + str(number) for number in range(1000)}
    assert serve(daemon, "n" * 10_000, labels=labels).store(KEYS) == 10
    for number in range(3):
        assert serve(daemon, *(f"{number}-{each}" for each in range(40))).load(KEYS) == 10
    ((names, kept),) = described(daemon)
    assert (len(names[0]), names[1:]) == (256, [f"2-{each}" for each in range(1, 16)])
    assert 50 < len(set(kept.values())) == len(kept) < 100
    longest = serve(daemon, "late", model="m" * 130_900, labels=labels)
    assert longest.store(KEYS) == 10


def test_labels_cost_no_namespace_its_warm_restart(daemon, start_engine):
    client, pool = start_engine(daemon.socket).client, Pool(1, 64)
    labels = {f"setting{number}": "x" * 150 for number in range(100)}
    for number in range(200):
        kv = client.register(f"model@{number}", pool.tensors, labels=labels)
        assert kv.store(KEYS[:1], [0]).wait() == 1
    assert daemon.crash_and_restart().dram()["blocks"] == 200


def test_one_name_is_not_taken_for_a_list_of_letters(daemon, serve):
    shards = serve(daemon).kv.namespace.shards
    with pytest.raises(TypeError, match="names must be a list of str"):
        Namespace("model", 16, shards, names="chat")
    with pytest.raises(TypeError, match="labels must map str to str"):
        Namespace("model", 16, shards, labels={"size": 1})


def test_a_quota_covers_a_namespace_from_when_it_gains_the_name(start_daemon, serve):
    daemon = start_daemon("--policy=lru", "--quota=chat:25%", dram=100 << 14)
    other, unnamed = (serve(daemon, model=model, block_bytes=64) for model in ("a@1", "a@2"))
    assert other.store(prompt(1, 20)) == 20
    assert unnamed.store(prompt(2, 40)) == unnamed.store(prompt(3, 40)) == 40
    named = serve(daemon, "chat", model="a@2", block_bytes=64)
    assert named.load(prompt(2, 40)) == named.load(prompt(3, 40)) == 40
    assert other.store(prompt(4, 50)) == 50
    assert [other.peek(prompt(1, 20)), named.peek(prompt(3, 40))] == [20, 30]
    assert [space["quota"] for space in daemon.stats()["namespaces"]] == [None, "chat"]
