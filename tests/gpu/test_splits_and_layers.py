"""Loads from another split, and layer-wise loads, on whichever driver there is."""

import sys
import time

import pytest

from support.engine import prompt
from support.gpu import await_registration, open_gpu
from support.splits import Model, SplitEngine, check_every_pairing
from ucmd import Client
from ucmd._native import CudaPath
from ucmd.ipc.copy.cuda import paths

SIZES = [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2)]


def _pair_every_size(pipe, socket, path):
    gpu = open_gpu()
    if path == "torch":
        sys.modules["ucmd.ipc.copy.cuda.access"] = None  # As if cuda-bindings were not installed.
    else:
        paths.CANDIDATES = (CudaPath[path],)
    with Client(socket, timeout=30) as client:
        if path != "torch":
            client.register("set-up", [gpu.allocate(4096).view(1, -1)])
            await_registration(client)
        pairs = sum(check_every_pairing(client, SIZES, seed, gpu) for seed in range(6))
        pipe.send(("value", (pairs, client.faults)))


@pytest.mark.parametrize("path", ["dma", "kernel", "staged", "torch"])
def test_every_pairing_of_sizes_loads_the_right_bytes(start_daemon, start_child, path):
    daemon = start_daemon("--page-size", "4K")
    assert start_child(_pair_every_size, daemon.socket, path).receive() == (6 * len(SIZES) ** 2, {})


def _load_through_a_pool(pipe, socket):
    gpu, keys = open_gpu(), prompt(1, 8)
    with Client(socket, timeout=30) as client:
        two, four = (SplitEngine(client, ranks, memory=gpu) for ranks in (2, 4))
        await_registration(client)
        two.store(keys)
        before = four.kv.locate(keys)
        counts = [engine.load(keys) for engine in (four, four, two)]
        pipe.send(("value", (before, counts, four.kv.locate(keys), two.kv.locate(keys))))


def test_a_pool_keeps_a_copy_for_each_split(start_with_pools, start_child):
    daemon = start_with_pools("0:32M")
    found = start_child(_load_through_a_pool, daemon.socket).receive()
    assert found == (["dram"] * 8, [8] * 3, ["hbm"] * 8, ["hbm"] * 8)


def _load_behind_a_long_kernel(pipe, socket):
    gpu, keys, model = open_gpu(), prompt(1, 8), Model(layers=8, windows=(None, 3))
    with Client(socket, timeout=30) as client:
        engine = SplitEngine(client, 1, 1, model, memory=gpu)
        await_registration(client)
        engine.store(keys)
        (rank,), ids = engine.ranks.values(), engine.ids(8)
        gpu.stall(2)
        rank.fill()  # The load must not overtake this.
        started = time.monotonic()
        transfer = engine.kv.load(keys, [ids, ids], layer_wise=True)
        counts = [transfer.wait_layer(layer) for layer in range(8)]
        blocked, done = time.monotonic() - started > 1.5, transfer.done()
        # Only the stream is waited for, so its order is what makes the bytes right.
        pipe.send(("value", (counts, blocked, done, rank.holds(keys, ids), transfer.wait())))


def test_waiting_for_a_layer_orders_the_stream_and_not_the_host(daemon, start_child):
    found = start_child(_load_behind_a_long_kernel, daemon.socket).receive()
    assert found == ([8] * 8, False, False, True, 8)
