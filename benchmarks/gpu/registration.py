"""How fast the arena registers with CUDA, and whether that stalls a neighbouring process."""

import multiprocessing
import time
from multiprocessing.connection import Connection

import numpy as np
import torch

from ucmd import Client
from ucmd.ctl.bench.gpu import await_registration
from ucmd.ctl.private_daemon import private_daemon

_ARENA_GIB = 8
_LONGEST_SECONDS = 60


def _neighbour(pipe: Connection) -> None:
    """Times small steps, as a decoding engine takes them, between one message and the next."""
    tensor = torch.ones(1024, device="cuda")
    tensor.add_(1).sum().item()
    pipe.send(None)
    while pipe.recv():
        steps, deadline = [], time.monotonic() + _LONGEST_SECONDS
        while not (steps and pipe.poll()) and (start := time.monotonic()) < deadline:
            tensor.add_(1).sum().item()
            steps.append(time.monotonic() - start)
        pipe.recv()
        pipe.send(np.percentile(steps, [50, 99, 100]) * 1e3)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    context.Process(target=_neighbour, args=(theirs,), daemon=True).start()
    theirs.close()
    tensor = torch.zeros(4, 1024, device="cuda")
    pipe.recv()

    def report(phase: str) -> None:
        pipe.send(None)
        print(
            "  neighbour's step {}: {:.2f} ms median, {:.2f} p99, {:.2f} at worst".format(
                phase, *pipe.recv()
            )
        )

    with private_daemon("--dram", f"{_ARENA_GIB}G") as socket, Client(socket, True) as client:
        pipe.send(True)
        time.sleep(1)
        report("before")
        start = time.perf_counter()
        client.register("model", [tensor])
        ready = time.perf_counter()
        pipe.send(True)
        await_registration(client)
        per_gib = (time.perf_counter() - ready) / _ARENA_GIB
        report("meanwhile")
        print(f"register() took {ready - start:.2f} s, and the arena {per_gib:.3f} s per GiB")
    pipe.send(False)


if __name__ == "__main__":
    main()
