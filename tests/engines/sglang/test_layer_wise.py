"""The linker in SGLang's `layer_wise` mode."""

import functools
import signal
import time

import pytest

from engines.sglang.models import SLIDING, prompt, save_model
from engines.sglang.server import Server, linker
from support.daemon import eventually
from ucmd import KVCache, Transfer

LAYER_WISE = {"load_mode": "layer_wise"}
TOLERANCE = 1e-4


@pytest.mark.parametrize("kind", ["full", "mla", "dsa", "full+draft"])
def test_the_pools_wait_for_their_layers(start_tree, kind, monkeypatch):
    page = 64 if kind == "dsa" else 16
    start_tree(kind, page=page).compute(prompt(200))
    waits, wait_layer = [], Transfer.wait_layer
    monkeypatch.setattr(Transfer, "done", lambda self: False)  # However soon it ends.
    monkeypatch.setattr(
        Transfer, "wait_layer", lambda self, at: waits.append(at) or wait_layer(self, at)
    )
    assert start_tree(kind, page=page, config=LAYER_WISE).load_back(prompt(200)) == 192
    assert waits == [1]


@pytest.mark.parametrize(
    ("owner", "method", "count"), [(KVCache, "load", 0), (Transfer, "done", 192)]
)
def test_a_killed_daemon_aborts_no_request(start_tree, daemon, monkeypatch, owner, method, count):
    """It dies before the load is granted, or after."""
    start_tree().compute(prompt(200))
    tree, usual = start_tree(config=LAYER_WISE), getattr(owner, method)

    def kill_first(*arguments, **options):
        daemon.end(signal.SIGKILL)
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, method, kill_first)
    free = tree.allocator.available_size()
    assert tree.load_back(prompt(200)) == count
    assert tree.allocator.available_size() == free - count


def test_a_prefix_on_a_drive_is_loaded_before_the_batch(start_daemon, start_tree, drive):
    daemon = start_daemon("--ssd", f"{drive}:64M")
    start_tree(socket=daemon.socket).compute(prompt(200))
    daemon.flush()
    daemon.end()
    daemon.start()
    eventually(lambda: daemon.ssd()["blocks"] == 12)
    assert start_tree(socket=daemon.socket, config=LAYER_WISE).load_back(prompt(200)) == 192


def test_a_server_of_two_ranks_matches_one_that_loads_as_usual(daemon, directory, cleanups):
    model = save_model(directory / "model", "olmo3", **SLIDING)
    time.sleep(1)  # A process's start is known only to the second.
    flags = "--max-total-tokens", 4096
    usual = Server(daemon, model, directory / "usual", *flags)
    cleanups.callback(usual.kill)
    server = Server(
        daemon,
        model,
        directory / "layer-wise",
        *(*flags, "--tp-size", 2),
        env={"SGLANG_CPU_OMP_THREADS_BIND": "0|0"},
        through=functools.partial(linker, **LAYER_WISE),
        fixed_weights=True,
    )
    cleanups.callback(server.kill)
    usual.wait_until_serving()
    server.wait_until_serving()

    def traffic():
        return daemon.stats()["traffic"]

    cold = usual.generate(prompt(200))
    eventually(lambda: traffic()["stored_blocks"] >= 2 * 12)
    warm = server.generate(prompt(200))
    assert (warm.cached, warm.tokens) == (192, cold.tokens)
    assert warm.distance(cold) < TOLERANCE
    assert server.generate(prompt(200)).details["device"] == 192
    eventually(lambda: traffic()["lookups"] >= 3)
    assert (traffic()["lookups"], traffic()["hit_blocks"]) == (3, 12)

    stored = traffic()["stored_blocks"]
    own = server.generate(prompt(100, 1))
    eventually(lambda: traffic()["stored_blocks"] >= stored + 2 * 2 * 6)
    reverse = usual.generate(prompt(100, 1))
    assert reverse.cached == 96
    assert reverse.distance(own) < TOLERANCE

    server.flush()
    daemon.zero_every_block()
    assert server.generate(prompt(200)).distance(cold) > 100 * TOLERANCE
