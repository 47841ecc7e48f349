"""Where batched DMA, the direct kernel and staging cross, alone and beside a matrix product."""

import contextlib
import statistics
from pathlib import Path

from ucmd._native import CudaPath
from ucmd.ctl.bench.gpu import GpuEngine, daemon_flags, speed
from ucmd.ctl.bench.workload import PIECES, Workload
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.copy.cuda import paths
from ucmd.ipc.text import format_size

Paths = tuple[CudaPath, ...]

COLUMNS = {
    "DMA": (CudaPath.dma,),
    "Direct kernel": (CudaPath.kernel,),
    "Staged": (CudaPath.staged,),
    "As the copier chooses": paths.CANDIDATES,
}
_PIECE_KIB = (1, 4, 16, 32, 128, 512)
_TOTAL_BYTES = 256 << 20
_PASSES = 3
_SMALL_LOADS = 50


def _engine(socket: Path, workload: Workload, allowed: Paths) -> contextlib.closing[GpuEngine]:
    paths.CANDIDATES = allowed
    return contextlib.closing(GpuEngine(socket, workload, "cuda"))


def large_transfer(socket: Path, workload: Workload, allowed: Paths, first: int) -> str:
    with _engine(socket, workload, allowed) as engine:
        passes = [(engine.store(n), engine.load(n)) for n in range(first, first + _PASSES)]
        store, load = (speed(workload, list(each)) for each in zip(*passes, strict=True))
        beside = engine.interference(first + _PASSES - 1, storing=False, timings=_PASSES)
    return f"{store:.0f} / {load:.0f} / {beside.speed:.0f}, {beside.slowdown:+.1%}"


def small_load(socket: Path, workload: Workload, allowed: Paths) -> str:
    with _engine(socket, workload, allowed) as engine:
        number = 1000 + workload.blocks  # No larger transfer has used it.
        engine.store(number)
        return f"{1e6 * statistics.median(engine.load(number) for _ in range(_SMALL_LOADS)):.0f}"


def main() -> None:
    header = f"{' | '.join(COLUMNS)} |\n|---{'|---' * len(COLUMNS)}|"
    with private_daemon(*daemon_flags(_TOTAL_BYTES)) as socket:
        print("GB/s: store / load / load beside the product, and the product's slowdown")
        print(f"| Piece | {header}")
        for kib in _PIECE_KIB:
            workload = Workload(PIECES * kib << 10, _TOTAL_BYTES)
            cells = [
                large_transfer(socket, workload, allowed, _PASSES * column)
                for column, allowed in enumerate(COLUMNS.values())
            ]
            print(f"| {kib} KiB | {' | '.join(cells)} |", flush=True)
        print(f"Microseconds for one load of 64 KiB blocks\n| Size | {header}")
        for size in (64 << 10, 1 << 20, 4 << 20):
            workload = Workload(64 << 10, size)
            cells = [small_load(socket, workload, allowed) for allowed in COLUMNS.values()]
            print(f"| {format_size(size)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
