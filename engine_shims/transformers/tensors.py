"""Translates between a layer's [rows, heads, tokens, dim] tensors and the client's blocks."""

from collections.abc import Sequence

import torch

Tensors = list[torch.Tensor]


def zeros(like: Sequence[torch.Tensor], tokens: int, rows: int = 1) -> Tensors:
    return [tensor.new_zeros((rows, tensor.shape[1], tokens, tensor.shape[3])) for tensor in like]


def bytes_per_token(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor[:, :, 0].nbytes for tensor in tensors)


def as_blocks(tensors: Sequence[torch.Tensor], block_tokens: int) -> Tensors:
    """Views of the first row's whole blocks, each shaped [blocks, heads, block_tokens, dim]."""
    return [
        tensor[0].unfold(1, block_tokens, block_tokens).permute(1, 0, 3, 2) for tensor in tensors
    ]
