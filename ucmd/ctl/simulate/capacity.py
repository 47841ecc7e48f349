"""Capacities as people type them, and the simulated arena that each stands for."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

from ucmd import _native
from ucmd.ctl.simulate.shapes import Group, Shape, prefix_bytes
from ucmd.ipc.text import parse_size

_PERCENT = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*%", re.ASCII)
_BLOCKS = re.compile(r"[1-9]\d{0,17}", re.ASCII)
_MAX_PAGES = 1 << 31
# With no size given, a block is taken to be so large that the history cap hardly binds.
_UNKNOWN_BLOCK_BYTES = 1 << 20


class Capacity(NamedTuple):
    text: str
    amount: Decimal
    unit: str  # "%", "blocks" or "bytes".


class Arena(NamedTuple):
    label: str
    blocks: int
    size: int | None  # None if the size of a block is unknown.
    pages: int


def parse_capacity(flag: str, text: str) -> Capacity:
    if percent := _PERCENT.fullmatch(text):
        return Capacity(text, Decimal(percent[1]), "%")
    if _BLOCKS.fullmatch(text):
        return Capacity(text, Decimal(text), "blocks")
    if text[-1:].isalpha():
        try:
            return Capacity(text, Decimal(parse_size(text)), "bytes")
        except ValueError:
            pass
    raise ValueError(
        f"{flag}: {text!r} is not a share (2%), a count of blocks (9522) or a size (64G)"
    )


class Sizes:
    """The sizes of a trace's blocks, and the largest page that they are all made of.

    With blocks of several sizes, a count of blocks means blocks of the mean size.
    """

    def __init__(self, trace: _native.Trace, shapes: dict[int, Shape]) -> None:
        """`shapes` is by the trace's `block_bytes`, and empty if no size is known."""
        self.are_known = bool(shapes)
        shapes = shapes or {0: [Group(0, _UNKNOWN_BLOCK_BYTES)]}
        counts = trace.unique_blocks_by_size
        self._unique_blocks = trace.unique_blocks
        self._mean_bytes = sum(n * prefix_bytes(shapes[key]) for key, n in counts.items())
        self._mean_bytes //= self._unique_blocks
        self._all_bytes = sum(n * size for key, n in counts.items() for _, size in shapes[key])
        sizes = [size for shape in shapes.values() for _, size in shape]
        self._unit = math.gcd(*sizes)
        # No byte is copied, so blocks that are too large for the daemon are scaled down.
        self._scale = -(-max(sizes) // _native.MAX_BLOCK_BYTES)
        self.page_bytes = max(self._unit // self._scale, 1)
        self.shapes = {
            key: [(window, size // self._unit * self.page_bytes) for window, size in shape]
            for key, shape in shapes.items()
        }

    def plan_arena(self, flag: str, capacity: Capacity, at_least: int = 0) -> Arena:
        blocks = max(int(capacity.amount), at_least)
        if capacity.unit == "%":
            blocks = max(int(capacity.amount * self._unique_blocks // 100), at_least)
        size = blocks * self._mean_bytes
        if capacity.unit == "bytes":
            self._require_known(flag, capacity.text)
            size, blocks = int(capacity.amount), int(capacity.amount) // self._mean_bytes
        if blocks == 0:
            raise ValueError(f"{flag} {capacity.text} is less than one block")
        # Room that is never used would only cost memory.
        pages = min(size, 2 * self._all_bytes) // self._unit
        if pages > _MAX_PAGES:
            raise ValueError(f"{flag} {capacity.text} is over the limit of {_MAX_PAGES:,} pages")
        usable = size - size % self._unit
        return Arena(capacity.text, blocks, usable if self.are_known else None, pages)

    def unbounded_pages(self) -> int:
        return min(2 * self._all_bytes // self._unit, _MAX_PAGES)

    def drive_pages(self, text: str, size: int) -> int:
        self._require_known("--ssd", text)
        size = min(size, 2 * self._all_bytes) // self._scale
        return min(size // _native.DRIVE_PAGE_BYTES, _native.MAX_DRIVES * _MAX_PAGES)

    def _require_known(self, flag: str, text: str) -> None:
        if not self.are_known:
            raise ValueError(f"{flag} {text} is in bytes, so it needs --model or --block-size")
