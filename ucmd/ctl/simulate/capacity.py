"""Capacities as people type them, and the simulated arena that each stands for."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

from ucmd import _native
from ucmd.ctl.simulate.reader import Trace
from ucmd.ipc.text import parse_size

_PERCENT = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*%", re.ASCII)
_BLOCKS = re.compile(r"[1-9]\d{0,17}", re.ASCII)
_MAX_PAGES = 1 << 31
# With no size given, a block is taken to be so large that the history cap hardly binds.
_UNKNOWN_BLOCK_BYTES = 1 << 20
_DAEMON_PAGE_BYTES = 16 << 10


class Capacity(NamedTuple):
    text: str
    amount: Decimal
    unit: str  # "%", "blocks" or "bytes".


class Arena(NamedTuple):
    label: str
    blocks: int
    size: int | None  # None if the size of a block is unknown.
    pages: int
    page_bytes: int


def parse_capacity(text: str) -> Capacity:
    if percent := _PERCENT.fullmatch(text):
        return Capacity(text, Decimal(percent[1]), "%")
    if _BLOCKS.fullmatch(text):
        return Capacity(text, Decimal(text), "blocks")
    if text[-1].isalpha():
        try:
            return Capacity(text, Decimal(parse_size(text)), "bytes")
        except ValueError:
            pass
    raise ValueError(
        f"--capacity: {text!r} is not a share (2%), a count of blocks (9522) or a size (64G)"
    )


def plan_arena(capacity: Capacity, trace: Trace, block_bytes: int | None) -> Arena:
    """With blocks of several sizes, a count of blocks means blocks of the mean size."""
    unique_blocks = trace.native.unique_blocks
    block_bytes = block_bytes or trace.native.unique_bytes // unique_blocks or None
    if capacity.unit == "bytes":
        if block_bytes is None:
            raise ValueError(
                f"--capacity {capacity.text} is in bytes, so it needs --model or --block-size"
            )
        blocks = int(capacity.amount) // block_bytes
    elif capacity.unit == "%":
        blocks = int(capacity.amount * unique_blocks // 100)
    else:
        blocks = int(capacity.amount)
    if blocks == 0:
        raise ValueError(f"--capacity {capacity.text} is less than one block")

    size = block_bytes and blocks * block_bytes
    page_bytes = min(block_bytes or _UNKNOWN_BLOCK_BYTES, _native.MAX_BLOCK_BYTES)
    pages, enough_pages = blocks, unique_blocks
    if size and len(trace.block_sizes) > 1:
        size = int(capacity.amount) if capacity.unit == "bytes" else size
        page_bytes = max(math.gcd(*trace.block_sizes), _DAEMON_PAGE_BYTES)
        pages = max(size // page_bytes, 1)
        enough_pages += trace.native.unique_bytes // page_bytes
    pages = min(pages, enough_pages)  # Room that is never used would only cost memory.
    if pages > _MAX_PAGES:
        raise ValueError(f"--capacity {capacity.text} is over the limit of {_MAX_PAGES:,} pages")
    return Arena(capacity.text, blocks, size, pages, page_bytes)
