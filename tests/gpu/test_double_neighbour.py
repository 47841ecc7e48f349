"""The client leaves the engine its memory and other ranks their GPUs, and says what is true."""

import sys

import pytest

from support.daemon import eventually
from support.engine import prompt
from support.gpu import GpuEngine

MIB = 1 << 20
MIG = "MIG-18181818-1818-1818-1818-181818181818"


def _serve_a_prompt(pipe, socket, native, options):
    if not native:
        sys.modules["ucmd.ipc.copy.cuda.access"] = None  # As if cuda-bindings were not installed.
    engine = GpuEngine(socket, blocks=32, block_bytes=MIB, registered=False, **options)
    counts = engine.store(prompt(1, 32)), engine.load(prompt(1, 32))
    assert counts == (32, 32), engine.log
    assert engine.client.faults == {}
    engine.client.close()
    return engine.gpu.free_bytes(least=True), "\n".join(engine.log)


@pytest.mark.parametrize("native", [True, False], ids=["native", "torch"])
def test_a_rank_makes_no_context_on_another_ranks_gpu(
    start_with_pools, start_child, violations, native
):
    daemon = start_with_pools("0:8M")
    _, log = start_child(_serve_a_prompt, daemon.socket, native, {"ordinal": 3}).receive()
    assert ("uses the pool on GPU 0" if native else "plain torch copies") in log
    assert violations.read_text() == ""


@pytest.mark.parametrize(
    ("native", "free_mib", "said"),
    [
        (True, 0, "so it copies through a bounce buffer"),
        (True, 150, "so it copies through a bounce buffer"),
        (True, 320, "so its staging buffers are"),
        (True, 400, "so its staging buffers are"),
        (False, 0, "plain torch copies"),
        (False, 460, "plain torch copies"),
    ],
)
def test_an_engine_that_has_used_nearly_all_the_memory_keeps_the_rest(
    start_daemon, start_child, native, free_mib, said
):
    daemon = start_daemon(dram="512M" if free_mib == 460 else "64M")
    options = {"free_bytes": free_mib * MIB}
    least_free, log = start_child(_serve_a_prompt, daemon.socket, native, options).receive()
    assert free_mib * MIB - least_free <= max(free_mib - 256, 0) * MIB / 4
    assert said in log
    assert ("plain torch copies" in log) == (not native)


def _leave_free(engine, size):
    engine.gpu.leave_free(size)


def _free_bytes(engine):
    return engine.gpu.free_bytes()


def test_page_tables_are_not_taken_from_an_engine_that_has_grown(
    start_daemon, start_gpu_engine, directory
):
    engine = start_gpu_engine(directory / "late.sock", registered=False)
    engine(_leave_free, 100 * MIB)
    start_daemon(socket=directory / "late.sock")
    eventually(lambda: "of the arena" in engine.log())
    assert engine("store", prompt(1, 64)) == engine("load", prompt(1, 64)) == 64
    assert engine(_free_bytes) == 100 * MIB
    assert "cuda:0 has too little free memory" in engine.log()


def _serve_on_rocm(pipe, socket):
    import torch

    torch.version.hip = "7.0.0"
    return _serve_a_prompt(pipe, socket, False, {})[1]


def test_an_amd_gpu_is_not_told_to_install_cuda(daemon, start_child):
    log = start_child(_serve_on_rocm, daemon.socket).receive()
    assert "plain torch copies" in log
    assert "NVIDIA GPUs only" in log
    assert "install" not in log


def test_a_host_with_no_nvidia_driver_is_told_so(start_with_pools, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # It hides a real one.
    daemon = start_with_pools("0:8M", env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert "pools need an NVIDIA GPU" in daemon.stats()["hbm"][0]["error"]


def test_a_mig_device_has_a_pool(start_with_pools, start_gpu_engine):
    daemon = start_with_pools(f"{MIG}:8M", f"{MIG[:-1]}9:8M")
    engine = start_gpu_engine(daemon.socket, {"CUDA_VISIBLE_DEVICES": MIG})
    assert engine("store", prompt(1, 9)) == engine("load", prompt(1, 9)) == 9
    pool, absent = daemon.stats()["hbm"]
    assert pool["loaded_blocks"] == 9
    assert "no such GPU" in absent["error"]
