"""KVStar: a block keeps its keys' largest channels, with neighbouring tokens averaged in pairs."""

import torch
from torch import Tensor

from ucmd.engine_shims.transformers.beyond.selectors.base import Selector

_CHANNEL_SHARE = 0.25


class KVStar(Selector):
    period = 8

    def __init__(self) -> None:
        self._channels: Tensor | None = None  # Shaped [heads, channels].

    def summarise(self, keys: Tensor) -> Tensor:
        if self._channels is None:
            count = max(int(keys.shape[3] * _CHANNEL_SHARE), 1)
            self._channels = keys.abs().mean((1, 2)).topk(count).indices
        kept = keys.take_along_dim(self._channels[:, None, None], 3)
        pairs = [pair.mean(2) for pair in torch.split(kept, 2, 2)]
        return torch.stack(pairs, 2).bfloat16()

    def score(self, queries: Tensor, summaries: Tensor) -> Tensor:
        assert self._channels is not None
        kept = queries.take_along_dim(self._channels[:, None], 2)
        logits = kept @ summaries.flatten(1, 2).float().transpose(1, 2)
        return torch.unflatten(logits, 2, summaries.shape[1:3]).logsumexp(3)
