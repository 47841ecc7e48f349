"""GSA: each key has a 128-bit code, and the Hamming distance between codes gives their angle."""

import functools
import math

import torch
from torch import Tensor

from ucmd.engine_shims.transformers.beyond.selectors.base import Selector

_BITS = 128


class GSA(Selector):
    period = 4

    def __init__(self) -> None:
        self._centre: Tensor | None = None

    def summarise(self, keys: Tensor) -> Tensor:
        keys = keys.float()
        if self._centre is None:
            # What all keys share changes no query's choice, but would decide most of the bits.
            self._centre = keys.mean((1, 2), keepdim=True)
            self._length = (keys - self._centre).norm(dim=3).mean((1, 2))[:, None, None]
        bits = torch.unflatten(_sides(keys - self._centre), 3, (-1, 8))
        return (bits * _bit_values(keys.device)).sum(4, dtype=torch.uint8)

    def score(self, queries: Tensor, summaries: Tensor) -> Tensor:
        bits = (summaries[..., None] & _bit_values(queries.device)).bool().flatten(3).flatten(1, 2)
        # torch cannot count bits, but a product of signs is the bits less twice the distance.
        agreement = _signs(_sides(queries)) @ _signs(bits).transpose(1, 2)
        cosines = (agreement * (math.pi / 2 / _BITS)).sin()
        logits = cosines * queries.norm(dim=2, keepdim=True) * self._length
        return torch.unflatten(logits, 2, summaries.shape[1:3]).logsumexp(3)


def _sides(vectors: Tensor) -> Tensor:
    return vectors @ _planes(vectors.shape[-1], vectors.device) > 0


def _signs(bits: Tensor) -> Tensor:
    return bits.float().mul_(2).sub_(1)


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


@functools.cache
def _planes(dim: int, device: torch.device) -> Tensor:
    """Random, but at right angles as far as the dimensions allow, which lowers the error."""
    generator = torch.Generator().manual_seed(0)
    squares = torch.randn(-(-_BITS // dim), dim, dim, generator=generator, dtype=torch.float32)
    return torch.cat([*torch.linalg.qr(squares).Q], 1)[:, :_BITS].to(device)
