"""How fast the arena registers with CUDA, and whom that stalls: the engine, or its neighbours."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from ucmd import Client
from ucmd.ctl.bench.gpu import await_registration
from ucmd.ctl.bench.workload import Worker
from ucmd.ctl.private_daemon import PrivateDaemon
from ucmd.ipc.copy.cuda.driver import Device, call, cu

_ARENA_BYTES = 8 << 30
_LONGEST_SECONDS = 40


class Probe:
    """Times, on a thread, small steps as a decoding engine takes them, and allocations."""

    def __init__(self) -> None:
        self._tensor = torch.ones(1024, device="cuda")
        self._device = Device(0)
        self._thread = ThreadPoolExecutor(1)
        self._stop = threading.Event()
        self._running: Future[str] | None = None
        self._step()

    def start(self) -> None:
        self._stop.clear()
        self._running = self._thread.submit(self._run)

    def stop(self) -> str:
        assert self._running
        self._stop.set()
        return self._running.result()

    def _step(self) -> None:
        self._tensor.add_(1).sum().item()

    def _allocate(self) -> None:
        with self._device.current():
            call(cu.cuMemFree, call(cu.cuMemAlloc, 2 << 20))

    def _run(self) -> str:
        times: list[list[float]] = []
        deadline = time.monotonic() + _LONGEST_SECONDS
        while not (times and self._stop.wait(0.001)) and time.monotonic() < deadline:
            times.append([_seconds(self._step), _seconds(self._allocate)])
        figures = 1e3 * np.percentile(times, [50, 99, 100], axis=0).T
        return " | ".join(" / ".join(f"{each:.2f}" for each in three) for three in figures)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _await_next_arena(client: Client, earlier: object) -> None:
    assert client._runtime
    assert client._runtime.gpu_access
    deadline = time.monotonic() + _LONGEST_SECONDS
    while client._runtime.gpu_access.registration is earlier and time.monotonic() < deadline:
        time.sleep(0.001)
    await_registration(client)


def main() -> None:
    with contextlib.ExitStack() as stack:
        neighbour, own = stack.enter_context(contextlib.closing(Worker(Probe))), Probe()
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-")))
        flags = "--backing", "memfd", "--dram", str(_ARENA_BYTES)
        daemon = stack.enter_context(PrivateDaemon(directory, *flags))
        client = stack.enter_context(Client(daemon.socket, required=True))
        tensor = torch.zeros(4, 1024, device="cuda")

        def report(phase: str, work: Callable[[], object]) -> None:
            neighbour.call("start")
            own.start()
            seconds = _seconds(work)
            print(
                f"| {phase} | {seconds:.2f} | {own.stop()} | {neighbour.call('stop')} |", flush=True
            )

        def start() -> None:
            client.register("model", [tensor])
            await_registration(client)

        print(f"An arena of {_ARENA_BYTES / (1 << 30):g} GiB. Milliseconds: median / p99 / worst")
        print(
            "| Phase | Seconds | Our step | Our allocation | A neighbour's step | Its allocation |"
        )
        print("|---|---|---|---|---|---|")
        report("Idle", lambda: time.sleep(1))
        report("The engine's start", start)
        assert client._runtime
        assert client._runtime.gpu_access
        earlier = client._runtime.gpu_access.registration
        daemon.kill()
        daemon.start()
        report("A new arena, while it serves", lambda: _await_next_arena(client, earlier))
        report("Unregistering", client.close)
        assert earlier
        per_gib = earlier.driver_seconds / (_ARENA_BYTES / (1 << 30))
        print(f"During the start, each GiB took {per_gib:.3f} s in the driver.")


if __name__ == "__main__":
    main()
