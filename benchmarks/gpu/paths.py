"""Where batched DMA, the direct kernel and staging cross, alone and beside a matrix product."""

import contextlib
import statistics
from pathlib import Path

from ucmd.ctl.bench.gpu import GpuEngine, speed
from ucmd.ctl.bench.workload import PIECES, Workload
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.cuda import copiers
from ucmd.ipc.cuda.copiers import NEVER, Tuning
from ucmd.ipc.text import format_size

PATHS = {
    "Batched DMA": Tuning(dma_from_piece_bytes=0),
    "Direct kernel": Tuning(dma_from_piece_bytes=NEVER, direct_below_bytes=NEVER),
    "Staged": Tuning(dma_from_piece_bytes=NEVER, direct_below_bytes=0),
}
_PIECE_KIB = (4, 16, 32, 64, 128, 512)
_TOTAL_BYTES = 512 << 20


def _engine(socket: Path, workload: Workload, tuning: Tuning) -> contextlib.closing[GpuEngine]:
    copiers.DEFAULT_TUNING = tuning
    return contextlib.closing(GpuEngine(socket, workload, "cuda"))


def large_transfer(socket: Path, workload: Workload, tuning: Tuning, first: int) -> str:
    with _engine(socket, workload, tuning) as engine:
        passes = [(engine.store(n), engine.load(n)) for n in range(first, first + 3)]
        store, load = (speed(workload, list(each)) for each in zip(*passes, strict=True))
        beside = engine.interference(first + 2, timings=3)
    return f"{store:.0f} / {load:.0f} / {beside.load_speed:.0f}, {beside.slowdown:+.1%}"


def small_load(socket: Path, workload: Workload, tuning: Tuning) -> str:
    with _engine(socket, workload, tuning) as engine:
        engine.store(workload.blocks)
        return f"{1e6 * statistics.median(engine.load(workload.blocks) for _ in range(50)):.0f}"


def main() -> None:
    header = f"{' | '.join(PATHS)} |\n|---|---|---|---|"
    with private_daemon("--dram", str(2 * _TOTAL_BYTES)) as socket:
        print("GB/s: store / load / load beside the product, and the product's slowdown")
        print(f"| Piece | {header}")
        for kib in _PIECE_KIB:
            workload = Workload(PIECES * kib << 10, _TOTAL_BYTES)
            cells = [
                large_transfer(socket, workload, t, 3 * n) for n, t in enumerate(PATHS.values())
            ]
            print(f"| {kib} KiB | {' | '.join(cells)} |", flush=True)
        print(f"Microseconds for one load of 64 KiB blocks\n| Size | {header}")
        for size in (64 << 10, 1 << 20, 4 << 20):
            cells = [small_load(socket, Workload(64 << 10, size), t) for t in PATHS.values()]
            print(f"| {format_size(size)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
