"""Hit ratios as a table, as JSON and as a plot."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.table import Table

from ucmd.ctl.simulate.capacity import Arena
from ucmd.ipc.text import format_size, printable

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Results(NamedTuple):
    arenas: Sequence[Arena]
    hit_ratios: Mapping[str, Sequence[float]]  # For each policy, one per arena.
    engine_ratio: float  # The share of all blocks that the engines had, and did not ask for.


def as_json(results: Results) -> str:
    rows = [
        {"policy": policy, "capacity_blocks": arena.blocks, "hit_ratio": ratio}
        | ({"capacity_bytes": arena.size} if arena.size else {})
        | ({"engine_hit_ratio": results.engine_ratio} if results.engine_ratio else {})
        for policy, ratios in results.hit_ratios.items()
        for arena, ratio in zip(results.arenas, ratios, strict=True)
    ]
    return json.dumps(rows, indent=2)


def as_table(results: Results) -> Table:
    """With both `lru` and `opt`, a last row gives the share of their gap that a policy closes."""
    table = Table("Capacity", box=box.MARKDOWN)
    sized = results.arenas[0].size is not None
    for heading in ("Blocks", *["Size"] * sized, *results.hit_ratios):
        table.add_column(heading, justify="right")
    for arena, *ratios in zip(results.arenas, *results.hit_ratios.values(), strict=True):
        size = [format_size(arena.size)] if arena.size else []
        cells = [f"{ratio:.2%}" for ratio in ratios]
        table.add_row(printable(arena.label), f"{arena.blocks:,}", *size, *cells)
    sums = {policy: sum(ratios) for policy, ratios in results.hit_ratios.items()}
    if len(sums) > 2 and (gap := sums.get("opt", 0) - sums.get("lru", float("inf"))) > 0:
        closed = [f"{(each - sums['lru']) / gap:z.1%}" for each in sums.values()]
        table.add_row("Gap closed", *[""] * (1 + sized), *closed)
    return table


def check_plot_path(path: Path) -> None:
    """Finds out before the work, not after, that the plot cannot be made."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ValueError(f"--plot {path} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib; install ucmd[plot]")


def plot(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    blocks = [arena.blocks for arena in results.arenas]
    for policy, ratios in results.hit_ratios.items():
        points = sorted(zip(blocks, (100 * ratio for ratio in ratios), strict=True))
        axes.plot(*zip(*points, strict=True), "kx--" if policy == "opt" else "o-", label=policy)
    axes.set_xscale("log")
    sizes = [format_size(each.size) if each.size else f"{each.blocks:,}" for each in results.arenas]
    axes.set_xticks(blocks, sizes)
    axes.minorticks_off()
    axes.set_xlabel("Capacity" if results.arenas[0].size else "Capacity in blocks")
    axes.set_ylabel("Hit ratio in %")
    axes.set_ylim(bottom=0)
    axes.set_title(printable(title), parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
