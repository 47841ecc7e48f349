"""Declares vLLM's KV cache groups as ucmd's.

A namespace has one block size, but vLLM's groups can each have their own. So a ucmd block spans
the least common multiple, as a hit of vLLM's own does, and a vLLM group with several blocks in that
span is declared once for each of them.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from ucmd.engine_shims.vllm.messages import BlockIds
from ucmd.engine_shims.vllm.releases import CacheGroup
from ucmd.engine_shims.vllm.settings import refuse


class Kind(Enum):
    """By the name of vLLM's manager."""

    FULL = "FullAttentionManager"
    # A prompt attends to all before it, and a reply to the prompt and a window of itself.
    REFERENCE = "RSWAManager"
    SLIDING = "SlidingWindowManager"
    # A draft reads only the window before the request's end, wherever a hit ends.
    DRAFT = "DFlashSlidingWindowManager"
    # A token attends only within its chunk, which is at most a window of that size.
    CHUNKED = "ChunkedLocalAttentionManager"
    RECURRENT = "MambaManager"


_KINDS = {kind.value: kind for kind in Kind}
# After a hit, vLLM rebuilds these itself if it does not cache them: by replaying the last window,
# or because a scratch block holds nothing at a block's end.
_REBUILT = {Kind.SLIDING.value, Kind.DRAFT.value, "CircularBufferManager", "KpoolTailManager"}


class Group(NamedTuple):
    source: int  # The vLLM group.
    kind: Kind
    layers: tuple[str, ...]  # Those of this pipeline stage.
    offset: int  # It has the vLLM group's blocks `offset`, `offset + step` and so on.
    step: int
    window: int | None
    reach: int  # In tokens.
    slack: int  # This many tokens past a window's end, vLLM frees the window's first block.

    def blocks(self, tables: Sequence[list[Any]], start: int, end: int) -> list[Any]:
        """A request's vLLM blocks that make up this group's part of ucmd blocks `start:end`."""
        return tables[self.source][start * self.step + self.offset : end * self.step : self.step]

    def first_position(self, token: int, block_tokens: int) -> int:
        """The first ucmd block whose part in this group has that token, or a later one."""
        block = max(token, 0) * self.step // block_tokens
        return math.ceil((block - self.offset) / self.step)


def declare_groups(sources: Sequence[CacheGroup]) -> tuple[int, list[Group]]:
    """Returns the tokens in a ucmd block, and the groups."""
    block_tokens = math.lcm(*(source.block_tokens for source in sources))
    groups = []
    for number, source in enumerate(sources):
        if not source.is_cached and source.manager in _REBUILT:
            continue
        kind, step = _kind_of(source), block_tokens // source.block_tokens
        needed = max(math.ceil(source.reach / source.block_tokens), 1)
        slack = source.reach - (needed - 1) * source.block_tokens
        for offset in range(step):
            window = None if kind in (Kind.FULL, Kind.REFERENCE) else (needed + offset) // step
            if window != 0:
                layers = tuple(source.specs)
                groups.append(
                    Group(number, kind, layers, offset, step, window, source.reach, slack)
                )
    if not groups:
        refuse("a model with no KV cache that vLLM itself would reuse")
    return block_tokens, groups


def block_ids(groups: Sequence[Sequence[Any]]) -> BlockIds:
    return [[None if block.is_null else block.block_id for block in group] for group in groups]


def _kind_of(source: CacheGroup) -> Kind:
    kind = _KINDS.get(source.manager)
    if kind is Kind.RECURRENT and not source.is_cached:
        refuse(
            "recurrent layers unless vLLM caches their states at the ends of steps",
            "add --enable-prefix-caching, and drop any --mamba-cache-mode",
        )
    if source.manager.startswith("HiSparse"):
        refuse("HiSparse, which moves blocks to the host by itself", "drop hisparse_config")
    if kind is None or not (source.is_cached and source.is_transferable):
        refuse(f"this model's KV cache group of {source.manager}, since no prefix determines it")
    return kind
