"""Says in words where more DRAM stops paying."""

import itertools
import math
from collections.abc import Sequence

from ucmd.ctl.simulate.capacity import Arena
from ucmd.ipc.text import format_size

_WORTH_HAVING = 0.01  # Of hit ratio, for twice the memory.


def advise(arenas: Sequence[Arena], ratios: Sequence[float], ceiling: float) -> str:
    """`ceiling` is the hit ratio of a cache that never evicts."""
    if ceiling < _WORTH_HAVING:
        return f"No cache helps this traffic: one that kept everything would hit {ceiling:.1%}."
    points = sorted(zip(arenas, ratios, strict=True), key=lambda point: point[0].blocks)
    best = f"A cache that kept everything would hit {ceiling:.1%}."
    gains = [
        (more - less) / max(math.log2(large.blocks / small.blocks), 1e-9)
        for (small, less), (large, more) in itertools.pairwise(points)
    ]
    for at, (arena, ratio) in enumerate(points):
        stops = f"More DRAM stops paying at about {_name(arena)}, which hits {ratio:.1%}"
        if ceiling - ratio < _WORTH_HAVING:
            return f"{stops}. {best}"
        # A flat start is a cache too small for any prompt to last until it comes back.
        if ratio > ceiling / 2 and gains[at:] and max(gains[at:]) < _WORTH_HAVING:
            largest = _name(points[-1][0])
            return f"{stops}: up to {largest}, each doubling adds under a point. {best}"
    arena, ratio = points[-1]
    return (
        f"More DRAM still pays at {_name(arena)}, which hits {ratio:.1%}. {best} "
        "Try a larger --capacity, or --ssd."
    )


def _name(arena: Arena) -> str:
    return format_size(arena.size) if arena.size else f"{arena.blocks:,} blocks"
