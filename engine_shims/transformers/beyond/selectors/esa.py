"""ESA: a block stands for its mean key."""

from torch import Tensor

from ucmd.engine_shims.transformers.beyond.selectors.base import Selector


class ESA(Selector):
    period = 5

    def summarise(self, keys: Tensor) -> Tensor:
        return keys.mean(2)

    def score(self, queries: Tensor, summaries: Tensor) -> Tensor:
        return queries @ summaries.float().transpose(1, 2)
