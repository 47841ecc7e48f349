"""The command itself: it runs the benchmarks against a private daemon, and prints them."""

import json
import re
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc import control
from ucmd.ipc.text import format_size, parse_size

_SIZE_UNIT = 32 << 20
_POOL_SECONDS = 60


class Figure(NamedTuple):
    work: str
    value: float
    unit: str
    remark: str = ""


def bench(
    device: Annotated[
        str, typer.Option(help="Where the tensors are: cpu, cuda or cuda:N.")
    ] = "cpu",
    size: Annotated[str, typer.Option(help="How much each pass copies.")] = "1G",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure lookups, stores and loads on this machine, with a private daemon."""
    total_bytes = parse_size(size) // _SIZE_UNIT * _SIZE_UNIT
    if not total_bytes:
        raise ValueError(f"--size must be at least {format_size(_SIZE_UNIT)}, not {size}")
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, not {device!r}")
    measured = _host_figures(total_bytes) if device == "cpu" else _gpu_figures(total_bytes, device)
    figures = []
    with Console(stderr=True).status("Measuring") as status:
        for figure in measured:
            figures.append(figure)
            status.update(f"Measuring ({len(figures)} done)")
    if as_json:
        print(json.dumps([figure._asdict() for figure in figures], indent=2))
        return
    table = Table("Work", "Result", "", box=box.MARKDOWN)
    for figure in figures:
        table.add_row(figure.work, f"{figure.value:,.1f} {figure.unit}", figure.remark)
    Console(width=160).print(table)


def _host_figures(total_bytes: int) -> Iterator[Figure]:
    from ucmd.ctl.bench import host
    from ucmd.ctl.bench.workload import Workload

    with private_daemon("--dram", str(2 * total_bytes)) as socket:
        for count in host.LOOKUP_KEYS:
            for paced, pace in ((False, "back to back"), (True, "one per ms")):
                microseconds = host.lookup_microseconds(socket, count, paced)
                yield Figure(f"Lookup of {count:,} keys, {pace}", microseconds, "µs")
        for block_bytes in host.BLOCK_BYTES:
            speeds = host.copy_speeds(host.HostEngine, socket, Workload(block_bytes, total_bytes))
            for verb, speed in zip(("Store", "Load"), speeds, strict=True):
                work = f"{verb}, {format_size(block_bytes)} paged blocks"
                yield Figure(work, speed.steady, "GB/s", f"first pass {speed.first:.1f}")


def _gpu_figures(total_bytes: int, device: str) -> Iterator[Figure]:
    if find_spec("torch") is None:
        raise ValueError("--device cuda needs torch, built for CUDA")
    import torch

    from ucmd.ctl.bench import gpu, host
    from ucmd.ctl.bench.workload import Workload

    ordinal = torch.device(device).index or 0
    if ordinal >= torch.cuda.device_count():
        raise ValueError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    dram = ("--dram", str(2 * total_bytes))
    pool = f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}:{2 * total_bytes}"
    for block_bytes in host.BLOCK_BYTES:
        workload = Workload(block_bytes, total_bytes)
        blocks = f"{format_size(block_bytes)} paged blocks"
        with private_daemon(*dram) as socket:
            link = gpu.link_speeds(socket, workload, device)
            beside = gpu.interference(socket, workload, device)
        for verb, ours, pinned in (("Store", *link[:2]), ("Load", *link[2:])):
            remark = f"{ours / pinned:.0%} of a pinned copy at {pinned:.1f} GB/s"
            yield Figure(f"{verb}, {blocks}", ours, "GB/s", remark)
        remark = f"the load runs at {beside.load_speed:.1f} GB/s"
        yield Figure(
            f"Matrix product beside a load, {blocks}", 100 * beside.slowdown, "% slower", remark
        )

        with private_daemon(*dram, "--hbm", pool) as socket:
            _await_pool(socket)
            pooled = gpu.link_speeds(socket, workload, device)
        remark = f"{pooled.store / pooled.pinned_store:.0%} of a pinned copy"
        yield Figure(f"Store to HBM and DRAM, {blocks}", pooled.store, "GB/s", remark)
        remark = f"{pooled.load / link.load:.1f} times a DRAM hit"
        yield Figure(f"Load from HBM, {blocks}", pooled.load, "GB/s", remark)


def _await_pool(socket: Path) -> None:
    deadline = time.monotonic() + _POOL_SECONDS
    while (pool := control.ask(socket, "stats")["hbm"][0])["state"] != "serving":
        if pool["error"] or time.monotonic() > deadline:
            raise OSError(f"the HBM pool did not start: {pool['error'] or 'it timed out'}")
        time.sleep(0.05)
