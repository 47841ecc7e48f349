"""What only a real GPU can show."""

import subprocess

from support.daemon import eventually
from support.engine import prompt
from support.gpu import GpuEngine, await_registration, capture_log
from support.tiny_model import check_two_processes
from ucmd import Client


def _used_mib():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))


def _copy_with_a_large_pool(pipe, socket):
    engine = GpuEngine(socket, blocks=256)
    ballast = engine.gpu.allocate(16 << 30)
    for seed in range(100_000):
        engine.kv.store(prompt(seed, 256), range(256)).wait()
    return len(ballast)


def test_a_killed_clients_gpu_memory_is_freed(start_with_pools, start_child):
    daemon = start_with_pools("0:64M")
    victim = start_child(_copy_with_a_large_pool, daemon.socket)
    eventually(lambda: daemon.dram()["blocks"] > 0, 120)
    before = _used_mib()
    victim.kill()
    eventually(lambda: _used_mib() <= before - (15 << 10))
    eventually(lambda: daemon.stats()["clients"] == [])
    assert daemon.stats()["hbm"][0]["state"] == "serving"


def _capture_while_storing(pipe, socket):
    import torch

    from ucmd.ipc.copy.cuda import queues

    queues.START_SECONDS = 0  # So that the arena is still being registered.
    engine = GpuEngine(socket, blocks=512, registered=False)
    keys, counter, graph = prompt(1, 512), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    engine.fill(keys, range(512))
    idle = torch.cuda.Stream()
    with torch.cuda.graph(graph):
        counter += 1
        stored = engine.kv.store(keys, range(512), stream=idle).wait()
        await_registration(engine.client)
    graph.replay()
    return stored, counter.item(), engine.load(keys), engine.client.faults


def test_transfers_and_registration_do_not_break_a_graph_capture(start_daemon, start_child):
    daemon = start_daemon(dram="4G")
    assert start_child(_capture_while_storing, daemon.socket).receive() == (512, 1, 512, {})


def _engine_dtypes(pipe, socket):
    import torch

    log = capture_log()
    with Client(socket) as client:
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float32):
            pool = torch.randn(2, 40, 8, 16, 128, device="cuda").to(dtype)
            kv = client.register("model", [pool.permute(1, 0, 3, 2, 4)])
            await_registration(client)
            assert kv.store(prompt(1, 20), range(20)).wait() == 20
            assert kv.load(prompt(1, 20), range(20, 40)).wait() == 20
            assert torch.equal(pool[:, :20].view(torch.uint8), pool[:, 20:].view(torch.uint8))
    return log


def test_an_engines_own_dtypes_and_allocator(daemon, start_child, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    log = start_child(_engine_dtypes, daemon.socket).receive()
    assert log == ["registered 64 MiB of the arena with CUDA"]


def test_a_second_process_skips_its_prefill_on_the_gpu():
    check_two_processes("cuda")
