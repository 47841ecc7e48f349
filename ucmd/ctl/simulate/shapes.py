"""What one of a trace's blocks takes in the cache: a size for each group of layers."""

from typing import NamedTuple

from ucmd.ctl.simulate.model_size import ModelSize

_ENGINE_BLOCK_TOKENS = 16  # vLLM's. Each of these is rounded up to whole pages.


class Group(NamedTuple):
    window: int  # In blocks: 0 for full attention, and 1 for a recurrent state.
    size: int


Shape = list[Group]


def in_pages(size: int, page_bytes: int) -> int:
    return -(-size // page_bytes) * page_bytes


def shape_of_model(model: ModelSize, block_tokens: int, page_bytes: int) -> Shape:
    part = min(block_tokens, _ENGINE_BLOCK_TOKENS)
    shape = []
    for window, token_bytes in sorted(model.token_bytes.items()):
        parts = -(-min(window or block_tokens, block_tokens) // part)
        blocks = window and max(-(-(window - 1) // block_tokens), 1)
        shape.append(Group(blocks, parts * in_pages(part * token_bytes, page_bytes)))
    return shape + [Group(1, in_pages(model.state_bytes, page_bytes))] * bool(model.state_bytes)


def shape_of_groups(groups: list[tuple[int, list[int]]], page_bytes: int) -> Shape:
    """Each group of a recorded trace has its window, and its size in each shard."""
    return [
        Group(window, sum(in_pages(size, page_bytes) for size in shards))
        for window, shards in groups
    ]


def prefix_bytes(shape: Shape) -> int:
    """What each block of a prompt takes. Windows and states come on top, for each prompt."""
    return sum(size for window, size in shape if not window) or sum(size for _, size in shape)
