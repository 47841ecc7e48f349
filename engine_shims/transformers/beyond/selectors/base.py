"""What a selector must do."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor


class Selector(ABC):
    """Estimates, from small summaries, how much attention each block would get.

    One is made for each layer of each request, so it may keep what it learns from the prompt.
    """

    period: ClassVar[int] = 5  # Blocks are chosen every so many steps, by those steps' queries.

    @abstractmethod
    def summarise(self, keys: Tensor) -> Tensor:
        """From keys shaped [heads, blocks, tokens, dim] to summaries shaped [heads, blocks, ...].

        It is called with the prompt's blocks, and then with each block of the reply.
        """

    @abstractmethod
    def score(self, queries: Tensor, summaries: Tensor) -> Tensor:
        """The logit of each query's attention to each block, shaped [heads, queries, blocks].

        `queries` are float32, scaled, and shaped [heads, queries, dim], where the heads are those
        of the keys. `summaries` may be those of any run of blocks.
        """
