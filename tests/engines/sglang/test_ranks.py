"""Two tensor-parallel ranks, each a process with its own cache, joined by a real process group."""

from unittest import mock

import pytest
import torch.distributed as dist

from engines.sglang.models import prompt, save_model
from engines.sglang.tree import Tree
from support.child import Child, tell
from support.daemon import eventually
from ucmd.engine_shims.sglang.splits import first_head


def serve(pipe, rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    result = None
    while True:
        function, arguments = tell(pipe, result)
        result = function(rank, *arguments)


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    rendezvous = tmp_path_factory.mktemp("ranks") / "rendezvous"
    ranks = [Child(serve, rank, rendezvous) for rank in range(2)]

    def call(function, *arguments):
        for rank in ranks:
            rank.resume((function, arguments))
        return [rank.receive() for rank in ranks]

    try:
        for rank in ranks:
            rank.receive()
        yield call
    finally:
        for rank in ranks:
            rank.kill()


def run(rank, sockets, model, kind, steps):
    """Ranks with different sockets are as if on different hosts."""
    with mock.patch("ucmd.engine_shims.sglang.ranks.this_host", return_value=str(sockets[rank])):
        tree = Tree(sockets[rank], model, kind, group=dist.group.WORLD)
    results = [tree.flush() if s == "flush" else getattr(tree, s)(prompt(200)) for s in steps]
    tree.close()
    return results[-1]


@pytest.mark.parametrize(
    ("kind", "entries"), [("full", 24), ("swa", 30), ("mla", 12), ("mla+mamba", 14)]
)
def test_each_rank_gets_its_own_bytes_and_latent_pages_are_stored_once(
    on_both_ranks, daemon, model, kind, entries
):
    engine = [daemon.socket] * 2, model, kind
    on_both_ranks(run, *engine, ["compute"])
    assert daemon.stats()["traffic"]["stored_blocks"] == entries
    assert on_both_ranks(run, *engine, ["hit"]) == [192, 192]


@pytest.mark.parametrize("kind", ["full", "hnd", "swa", "mla", "mamba", "mla+mamba", "full+draft"])
def test_one_rank_and_two_share_every_byte(on_both_ranks, start_tree, start_daemon, model, kind):
    first, second = start_daemon(), start_daemon()
    on_both_ranks(run, [first.socket] * 2, model, kind, ["compute"])
    stored = first.stats()["traffic"]["stored_bytes"]
    assert start_tree(kind, socket=first.socket).hit(prompt(200)) == 192
    assert first.stats()["traffic"]["stored_bytes"] == stored
    start_tree(kind, socket=second.socket).compute(prompt(200))
    assert on_both_ranks(run, [second.socket] * 2, model, kind, ["hit"]) == [192, 192]


def test_replicated_heads_are_known_only_if_every_layer_has_as_many(start_tree, tmp_path):
    start_tree()  # Its model has 2.
    assert [first_head(1, rank, 4) for rank in range(4)] == [0, 0, 1, 1]
    start_tree(model=save_model(tmp_path, swa_num_key_value_heads=4))
    assert [first_head(1, rank, 4) for rank in range(4)] == [0, 1, 2, 3]


def load_layer_wise(rank, socket, model, failing_rank):
    tree = Tree(socket, model, group=dist.group.WORLD, config={"load_mode": "layer_wise"})
    linker = tree.cache.linker.cache_linker
    if rank == failing_rank:  # After its lookup, as when the daemon dies.
        load = linker.load
        linker.load = lambda *arguments: linker._client.close() or load(*arguments)
    count = tree.load_back(prompt(200))
    tree.close()
    return count


@pytest.mark.parametrize(("failing_rank", "count"), [(None, 192), (1, 0)])
def test_both_ranks_load_layer_wise_or_neither_does(
    on_both_ranks, start_tree, daemon, model, failing_rank, count
):
    start_tree().compute(prompt(200))
    assert on_both_ranks(load_layer_wise, daemon.socket, model, failing_rank) == [count] * 2


def test_the_ranks_move_to_one_private_namespace_after_a_flush(on_both_ranks, daemon, model):
    engine = [daemon.socket] * 2, model, "full"
    on_both_ranks(run, *engine, ["flush", "compute"])
    eventually(lambda: len(daemon.stats()["namespaces"]) == 1)
    assert daemon.stats()["traffic"]["stored_blocks"] == 24
    assert on_both_ranks(run, *engine, ["hit"]) == [0, 0]


@pytest.mark.parametrize("kind", ["full", "mla"])
def test_ranks_on_two_hosts_hit_only_if_both_daemons_do(on_both_ranks, start_daemon, model, kind):
    first, second, empty = (start_daemon() for _ in range(3))
    on_both_ranks(run, [first.socket, second.socket], model, kind, ["compute"])
    assert on_both_ranks(run, [first.socket, second.socket], model, kind, ["hit"]) == [192, 192]
    assert on_both_ranks(run, [first.socket, empty.socket], model, kind, ["hit"]) == [0, 0]
    eventually(lambda: first.dram()["held_bytes"] == 0)


def test_a_request_counts_once_however_many_ranks_look_it_up(on_both_ranks, daemon, model):
    on_both_ranks(run, [daemon.socket] * 2, model, "full", ["hit"])
    assert daemon.stats()["traffic"]["lookups"] == 1
