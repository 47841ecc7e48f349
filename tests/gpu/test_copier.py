"""The CUDA copier, on whichever driver there is."""

import signal
import sys

import numpy as np
import pytest

from support.daemon import eventually
from support.engine import POISON, content, prompt
from support.gpu import GpuEngine, await_registration, capture_log, open_gpu
from ucmd import Client
from ucmd._native import CudaPath
from ucmd.ipc.copy import gpu_memory
from ucmd.ipc.copy.cuda import copiers, paths
from ucmd.ipc.copy.cuda.kernel import compile_kernel

PATHS = ["measured", "dma", "kernel", "staged", "bounced", "torch", "torch with no memory"]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_kernel_compiles(architecture):
    code = compile_kernel(architecture)
    assert code.startswith(b"\x7fELF")
    assert b"ucmd_copy" in code


def test_processes_exchange_blocks_between_gpu_and_host(daemon, start_gpu_engine, start_engine):
    writer = start_gpu_engine(daemon.socket, blocks=50)
    reader = start_gpu_engine(daemon.socket, blocks=90)
    host = start_engine(daemon.socket)
    assert writer("store", prompt(1, 50)) == 50
    assert reader("load", prompt(1, 70)) == 50
    assert host.load(prompt(1, 50)) == 50
    assert host.store(prompt(2, 3)) == 3
    assert reader("load", prompt(2, 3)) == 3
    assert reader.log() == "registered 64 MiB of the arena with CUDA"


def _random_views(random, blocks):
    """(offset, shape, strides) in bytes of a few tensors, and the size of their buffer."""
    unit = int(random.choice([1, 2, 4, 16, 64]))
    uniform = random.random() < 0.4
    views, end = [], unit * int(random.integers(0, 5))
    for _ in range(random.integers(1, 5)):
        if not (uniform and views):
            rows = int(random.choice([1, 2, 7]))
            length = unit * int(random.integers(1, random.choice([10, 300, 90_000 // unit])))
        row_stride = length + unit * int(random.integers(0, 3))
        if random.random() < 0.5:
            strides = (rows * row_stride + unit * int(random.integers(0, 3)), row_stride, 1)
        else:  # K and V first, as some attention backends have it.
            strides = (row_stride, blocks * row_stride, 1)
        views.append((end, (blocks, rows, length), strides))
        end += (blocks - 1) * strides[0] + (rows - 1) * strides[1] + length + unit
    return views, end


def _compare_with_cpu_copier(pipe, socket, path):
    gpu = open_gpu()
    if path == "torch with no memory":
        gpu_memory.our_share = lambda free_bytes: 0
    if "torch" in path:
        sys.modules["ucmd.ipc.copy.cuda.access"] = None  # As if cuda-bindings were not installed.
    elif path in ("dma", "kernel", "staged"):
        paths.CANDIDATES = (CudaPath[path],)
    copiers.BATCH_BYTES = 256 << 10  # So that a block may need the staging buffer several times.
    log, random, blocks = capture_log(), np.random.default_rng(5), 9
    with Client(socket, timeout=30) as client:
        for case in range(40):
            views, size = _random_views(random, blocks)
            host, device = np.zeros(size, np.uint8), gpu.allocate(size)
            on_host = [np.ndarray(shape, np.uint8, host, at, steps) for at, shape, steps in views]
            on_gpu = [device.as_strided(shape, steps, at) for at, shape, steps in views]
            host_kv, gpu_kv = client.register("model", on_host), client.register("model", on_gpu)
            if "torch" not in path:
                await_registration(client)
            if path == "bounced":
                client._runtime.link.session.set_registered(0, 0)
            stored, loaded = random.permutation(blocks)[:6], random.permutation(blocks)[:6]
            if case % 4 == 0:
                stored = loaded = np.arange(6)  # Neighbours, whose copies merge.

            host[:] = random.integers(0, 256, size, np.uint8)
            gpu.upload(device, host)
            by_cpu, by_gpu = prompt(2 * case, 6), prompt(2 * case + 1, 6)
            assert host_kv.store(by_cpu, stored).wait() == gpu_kv.store(by_gpu, stored).wait() == 6
            host[:] = POISON
            gpu.upload(device, host)
            assert host_kv.load(by_gpu, loaded).wait() == gpu_kv.load(by_cpu, loaded).wait() == 6
            assert np.array_equal(gpu.download(device), host), views
            assert (host != POISON).any()
        return log, client.faults


@pytest.mark.parametrize("path", PATHS)
def test_each_path_agrees_with_the_cpu_copier_on_odd_layouts(start_daemon, start_child, path):
    daemon = start_daemon("--page-size", "4K", dram="40M")  # Small, so that it fragments.
    log, faults = start_child(_compare_with_cpu_copier, daemon.socket, path).receive()
    assert faults == {}
    assert len(log) == 1
    assert ("plain torch copies" in log[0]) == ("torch" in path)


def test_blocks_may_straddle_two_registrations(daemon, start_gpu_engine):
    engine = start_gpu_engine(daemon.socket, blocks=3, block_bytes=10_000_000)
    assert engine("store", prompt(1, 3)) == engine("load", prompt(1, 3)) == 3


def _follow_the_stream(engine, explicit):
    import torch

    keys, ids = prompt(int(explicit), 20), engine.ids(20)
    stream = torch.cuda.Stream(torch.device("cuda", 0))
    with torch.cuda.stream(stream):
        engine.gpu.stall(2)
        engine.fill(keys, ids)
        if not explicit:
            transfer = engine.kv.store(keys, ids)
    if explicit:
        transfer = engine.kv.store(keys, ids, stream=stream)
    with pytest.raises(TimeoutError):
        transfer.wait(0.05)
    assert transfer.wait() == 20
    assert engine.load(keys) == 20


def _cancel_behind_a_busy_stream(engine):
    engine.fill()
    engine.gpu.stall(2)
    transfer = engine.kv.load(prompt(0, 20), range(20))
    transfer.cancel()
    assert transfer.wait(1) == 0
    assert (engine.read() == POISON).all()


def test_a_transfer_follows_the_engines_stream(daemon, start_gpu_engine):
    engine = start_gpu_engine(daemon.socket)
    engine(_follow_the_stream, False)
    engine(_follow_the_stream, True)
    engine(_cancel_behind_a_busy_stream)
    assert daemon.dram()["held_bytes"] == 0


def _pass_a_parked_load(pipe, socket, path):
    if path == "torch":
        sys.modules["ucmd.ipc.copy.cuda.access"] = None
    engine = GpuEngine(socket, blocks=128, registered=path != "torch")
    assert engine.store(prompt(2, 20)) == 20
    slow = engine.kv.load(prompt(1, 64), range(64))
    assert engine.kv.load(prompt(2, 20), range(64, 84)).wait() == 20
    assert not slow.done()
    assert slow.wait() == 64
    keys = [*prompt(1, 64), *prompt(2, 20)]
    return np.array_equal(engine.read()[:84], content(keys, engine.block_bytes))


@pytest.mark.parametrize("path", ["measured", "torch"])
def test_a_load_passes_one_that_waits_for_a_drive(
    start_daemon, start_engine, start_child, faulty_drive, path
):
    daemon = start_daemon("--ssd", f"{faulty_drive}:16M", dram="8M")
    assert start_engine(daemon.socket).store(prompt(1, 64)) == 64
    daemon.end()
    daemon.start()
    faulty_drive.limit(2 << 20, on="reads", file="ucmd.slab")
    assert start_child(_pass_a_parked_load, daemon.socket, path).receive()


def _load_beside_a_long_kernel(engine):
    import torch

    keys, idle = prompt(1, 64), torch.cuda.Stream()
    engine.store(keys)
    engine.gpu.stall(30)
    return engine.kv.load(keys, range(64), stream=idle).wait(20)


def test_a_transfer_does_not_wait_for_the_default_stream(daemon, start_gpu_engine):
    assert start_gpu_engine(daemon.socket)(_load_beside_a_long_kernel) == 64


def _connected(engine):
    return engine.client.connected


def test_a_gpu_engine_goes_on_through_a_restart(start_with_pools, start_gpu_engine):
    daemon = start_with_pools("0:16M")
    engine = start_gpu_engine(daemon.socket)
    assert engine("store", prompt(1, 30)) == 30
    daemon.end(signal.SIGTERM)
    eventually(lambda: not engine(_connected))
    assert engine("load", prompt(1, 30)) == 0
    daemon.start()
    eventually(lambda: engine.log().count("uses the pool") == 2, 60)
    assert engine("store", prompt(2, 30)) == 30
    assert engine("load", prompt(2, 30)) == 30
    assert daemon.stats()["hbm"][0]["loaded_blocks"] == 30


def _store_forever(pipe, socket):
    engine = GpuEngine(socket, blocks=128, block_bytes=256 << 10)
    engine.fill()
    for seed in range(1000, 20_000):
        # Two at once, so that a copy is always under way.
        transfers = [engine.kv.store(prompt(2 * seed + n, 128), range(128)) for n in range(2)]
        [transfer.wait() for transfer in transfers]


def test_a_client_killed_in_mid_copy_corrupts_nothing(start_daemon, start_child, start_engine):
    daemon = start_daemon(dram="128M")
    victim = start_child(_store_forever, daemon.socket)

    def stopped_in_mid_copy():
        victim.pause()
        if daemon.dram()["held_bytes"] > 0:
            return True
        victim.unpause()

    eventually(lambda: daemon.dram()["blocks"] > 0, 60)
    eventually(stopped_in_mid_copy, 60)
    victim.kill()
    survivor = start_engine(daemon.socket, blocks=1400)
    assert survivor.store(prompt(1, 1400)) == 1400
    eventually(lambda: daemon.dram()["held_bytes"] == 0)
    assert survivor.load(prompt(1, 1400)) == 1400
