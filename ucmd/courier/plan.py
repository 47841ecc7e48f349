"""Decides what to fetch: what the longest prefix needs that this host and the store have between
them, by the same window rule as a lookup."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

_FIRST_ASK = 8  # Most probes find nothing, so the first question is short.
_LATER_ASK = 1024

# Whether the store has every shard of a group's blocks, at these positions.
Ask = Callable[[int, Sequence[int]], Sequence[bool]]


def plan_fetch(windows: Sequence[int], present: NDArray[np.bool_], ask: Ask) -> list[list[int]]:
    """Returns the positions for each group. A window of 0 is full attention."""
    length = present.shape[1]
    for group in (group for group, window in enumerate(windows) if not window):
        length = _first_gap(group, np.flatnonzero(~present[group, :length]).tolist(), length, ask)
    ends = np.arange(length + 1)
    usable = np.ones(length + 1, bool)
    for group in (group for group, window in enumerate(windows) if window):
        gaps = ~present[group, :length]
        missing = np.flatnonzero(gaps).tolist()
        for start in range(0, len(missing), _LATER_ASK):
            part = missing[start : start + _LATER_ASK]
            gaps[part] = np.logical_not(ask(group, part))
        gaps_before = np.concatenate(([0], np.cumsum(gaps)))
        usable &= gaps_before == gaps_before[np.maximum(ends - windows[group], 0)]
    length = int(np.flatnonzero(usable)[-1])
    firsts = [max(length - window, 0) if window else 0 for window in windows]
    return [
        (np.flatnonzero(~present[group, first:length]) + first).tolist()
        for group, first in enumerate(firsts)
    ]


def _first_gap(group: int, missing: list[int], length: int, ask: Ask) -> int:
    count = _FIRST_ASK
    while missing:
        part, missing, count = missing[:count], missing[count:], _LATER_ASK
        for position, found in zip(part, ask(group, part), strict=True):
            if not found:
                return position
    return length
