"""Registering the arena: when it happens, whom it stalls, and how long it lasts."""

import signal
from typing import NamedTuple

import pytest

from support.config_file import ConfigFile
from support.daemon import eventually
from support.engine import prompt
from support.gpu import await_registration

MIB = 1 << 20
SLOW = {"CUDA_DOUBLE_RATES": "register_gb_per_s:1"}


class Call(NamedTuple):
    pid: float
    start: float
    end: float
    size: float


@pytest.fixture
def registrations(violations):
    """Gives the calls that have held the driver's lock since it was last asked."""
    record = violations.with_suffix(".registrations")

    def take():
        lines = record.read_text().splitlines()
        record.write_text("")
        return [Call(*map(float, line.split())) for line in lines]

    return take


def _share_of_the_time(calls):
    return sum(call.end - call.start for call in calls[:-1]) / (calls[-1].start - calls[0].start)


def _await_arena(engine, times=1):
    eventually(lambda: engine.log().count("of the arena with CUDA") == times, 60)


def _connected(engine):
    return engine.client.connected


def _allocations(engine):
    return engine.gpu.library.doubleAllocations()


def _bounced_bytes(engine, keys):
    """Loads, and says how much a kernel took from host memory rather than a DMA."""
    before = engine.gpu.count("kernel_host_bytes")
    assert engine.load(keys) == len(keys)
    return engine.gpu.count("kernel_host_bytes") - before


def test_the_arena_is_registered_during_the_engines_start(
    start_daemon, start_gpu_engine, registrations
):
    daemon = start_daemon(dram="512M")
    engine = start_gpu_engine(daemon.socket, SLOW, registered=False)
    assert engine.log() == "registered 512 MiB of the arena with CUDA"
    assert max(call.size for call in registrations()) <= 8 * MIB


def _start_in_little_time(pipe, socket):
    from support.gpu import GpuEngine
    from ucmd.ipc.copy.cuda import queues

    queues.START_SECONDS = 0.05
    engine = GpuEngine(socket, registered=False)
    log_at_start = list(engine.log)
    assert engine.store(prompt(1, 64)) == engine.load(prompt(1, 64)) == 64
    await_registration(engine.client)
    return log_at_start


def test_a_start_does_not_wait_long_and_the_rest_is_paced(
    start_daemon, start_child, registrations, monkeypatch
):
    daemon = start_daemon(dram="512M")
    monkeypatch.setenv(*SLOW.copy().popitem())
    assert start_child(_start_in_little_time, daemon.socket).receive() == []
    assert _share_of_the_time(registrations()[-40:]) <= 1 / 3


@pytest.mark.parametrize("ranks", [1, 3])
def test_serving_engines_together_spend_a_third_of_the_time_in_the_driver(
    start_daemon, start_gpu_engine, directory, registrations, ranks
):
    socket = directory / "late.sock"
    engines = [start_gpu_engine(socket, SLOW, registered=False) for _ in range(ranks)]
    for engine in engines:
        assert not engine(_connected)
    registrations()
    start_daemon(dram="384M", socket=socket)
    for engine in engines:
        _await_arena(engine)
    calls = registrations()
    assert sum(call.size for call in calls) == ranks * 384 * MIB
    assert max(call.size for call in calls) <= 8 * MIB
    assert _share_of_the_time(calls) <= 0.37  # A rank is unknown to the others in its first pause.


def test_the_same_arena_stays_registered_through_restarts(daemon, start_gpu_engine, registrations):
    engine = start_gpu_engine(daemon.socket)
    assert engine("store", prompt(0, 64)) == 64
    registrations()
    for seed, number in enumerate((signal.SIGKILL, signal.SIGUSR1), start=1):
        daemon.end(number)
        eventually(lambda: not engine(_connected))
        daemon.start()
        eventually(lambda: engine(_connected))
        eventually(lambda: engine(_bounced_bytes, prompt(0, 64)) < 64 << 10)
        assert engine("store", prompt(seed, 64)) == engine("load", prompt(seed, 64)) == 64
        # The new daemon knows of the GPU, whose copies may outlast a killed client's lock.
        eventually(lambda: [p.stat().st_size for p in daemon.segments() if "lock" in p.name] == [1])
    assert registrations() == []


def test_an_arena_that_is_gone_is_unregistered_and_its_successor_registered(
    start_daemon, start_gpu_engine
):
    daemon = start_daemon()
    engine = start_gpu_engine(daemon.socket)
    with_arena = engine(_allocations)
    daemon.end(signal.SIGKILL)
    daemon = start_daemon("--page-size=32K", dram="32M", socket=daemon.socket)
    _await_arena(engine, times=2)
    assert engine("store", prompt(1, 64)) == engine("load", prompt(1, 64)) == 64
    daemon.end(signal.SIGTERM)
    eventually(lambda: engine(_allocations) == with_arena - 8)


def test_a_resized_arena_is_registered_again(start_daemon, start_gpu_engine, directory):
    """The driver would otherwise go on using pages that the arena has given up."""
    file = ConfigFile(directory / "ucmd.toml", dram="64M")
    daemon = start_daemon("--config", file.path, dram=None)
    engine = start_gpu_engine(daemon.socket)
    at_first = engine(_allocations)
    assert engine("store", prompt(0, 64)) == 64
    for times, mib in enumerate((16, 100), start=2):
        file.reload(daemon, dram=f"{mib}M")
        assert engine("store", prompt(mib, 64)) == engine("load", prompt(mib, 64)) == 64
        _await_arena(engine, times)
        assert engine(_allocations) == at_first - 8 + -(-mib // 8)
        assert engine(_bounced_bytes, prompt(0, 64)) < 64 << 10
