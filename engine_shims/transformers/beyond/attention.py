"""Causal attention for queries at any positions. Tensors are shaped [heads, tokens, dim]."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

TILE_TOKENS = 256  # Bounds a mask's size, and the work spent on scores that it hides.


def causal_attention(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """Each query sees the keys up to its position. `positions` ascend, and are on the CPU."""
    end = int(positions[-1]) + 1
    if len(positions) == 1:
        return attention(queries, keys[:, :end], values[:, :end], scale)
    if len(positions) == end:
        return attention(queries, keys[:, :end], values[:, :end], scale, causal=True)
    results = []
    for tile, rows in zip(
        torch.split(queries, TILE_TOKENS, 1), torch.split(positions, TILE_TOKENS), strict=True
    ):
        start, end = int(rows[0]), int(rows[-1]) + 1
        mask = tile.new_zeros(len(rows), end)
        mask[:, start:].masked_fill_(later(rows.to(tile.device), start, end), -torch.inf)
        results.append(attention(tile, keys[:, :end], values[:, :end], scale, mask))
    return torch.cat(results, 1)


def later(positions: Tensor, start: int, end: int) -> Tensor:
    """For each position, which of those from `start` to `end` come after it."""
    return torch.arange(start, end, device=positions.device) > positions[:, None]


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    # With the KV heads as the batch, every fused kernel shares them without a copy.
    heads, tokens, _ = queries.shape
    grouped = torch.unflatten(queries, 0, (len(keys), -1))
    if tokens == 1 and not causal:
        grouped = grouped.transpose(1, 2)  # One pass over the keys serves the whole group.
    keys, values = (each[:, None].expand(-1, grouped.shape[1], -1, -1) for each in (keys, values))
    result = scaled_dot_product_attention(
        grouped, keys, values, mask, is_causal=causal, scale=scale
    )
    return result.reshape(heads, tokens, -1)
