"""The blocks of one layer that are in the engine's memory, and how they are exchanged."""

import math

import torch
from torch import Tensor

from ucmd.engine_shims.common.attention import attention
from ucmd.engine_shims.common.layer_kv import LayerKV, tokens_of
from ucmd.engine_shims.transformers.beyond.offloaded_kv import Fetch, OffloadedKV
from ucmd.engine_shims.transformers.beyond.selectors import Selector

_LATEST_BLOCKS = 2  # These whole blocks always stay, as do the first and the unfinished one.
_LEAST_PLACES = _LATEST_BLOCKS + 2
_SCORING_PARTS = 8  # A selector's temporaries may be many times the size of its summaries.
_FOLLOWING = 0.5


class SparseLayer:
    """Each place of its buffer has one block, in any order, but the last has the unfinished one.

    Blocks are chosen after a step's attention, and arrive while the other layers compute. They go
    straight into the places of those that they replace, which nothing reads until the next step.
    """

    def __init__(
        self,
        number: int,
        offloaded: OffloadedKV,
        selector: Selector,
        budget: float,
        block_tokens: int,
    ) -> None:
        self._number, self._offloaded, self._selector = number, offloaded, selector
        self._budget, self._size = budget, block_tokens
        self._summaries: Tensor | None = None
        self._fetch: Fetch | None = None
        self._steps = 0

    def begin(self, prompt: LayerKV, queries: Tensor) -> None:
        """Takes what it keeps from the prompt's whole KV. `queries` are the latest, scaled."""
        size = self._size
        self._blocks, self._filled = divmod(len(prompt), size)
        self._queries = queries[:, -self._selector.period :].clone()
        self._summarise(prompt.keys[:, : self._blocks * size])
        self._resident = sorted(self._best())  # The block in each place but the last.
        self._kv = prompt.zeros((len(self._resident) + 1) * size)
        self._kv[:-size] = prompt[tokens_of(self._resident, size)]
        self._kv[-size:][: self._filled] = prompt[self._blocks * size :]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._fetch:
            fetch, self._fetch = self._fetch, None
            fetch.finish()
        end = len(self._resident) * self._size + self._filled + 1
        self._kv[end - 1 : end] = LayerKV(key, value)
        result = attention(query, self._kv.keys[:, :end], self._kv.values[:, :end], scale)
        self._queries = torch.cat([self._queries, query * scale], 1)[:, -self._selector.period :]
        self._filled += 1
        self._steps += 1
        if self._filled == self._size:
            self._finish_block()
        if self._steps % self._selector.period == 0:
            self._exchange()
        return result

    def close(self) -> None:
        if self._fetch:
            self._fetch.transfer.wait()

    def _finish_block(self) -> None:
        """Offloads the last place's block, and moves it to a new place or that of the worst."""
        size, block, last = self._size, self._blocks, len(self._resident)
        self._offloaded.put(self._number, range(block, block + 1), self._kv, last)
        self._summarise(self._kv.keys[:, -size:])
        self._blocks, self._filled = block + 1, 0
        if last < self._capacity():
            self._resident.append(block)
            self._kv.reserve(len(self._kv) + size)
        else:
            worst = int(self._votes()[self._resident].argmin())
            self._resident[worst] = block
            self._kv[worst * size : (worst + 1) * size] = self._kv[-size:]

    def _exchange(self) -> None:
        best = self._best()
        if wanted := sorted(best.difference(self._resident)):
            places = [place for place, block in enumerate(self._resident) if block not in best]
            for place, block in zip(places, wanted, strict=True):
                self._resident[place] = block
            self._fetch = self._offloaded.fetch(self._number, wanted, self._kv, places)

    def _capacity(self) -> int:
        """How many whole blocks stay. The unfinished one counts towards the budget too."""
        return max(math.floor(self._budget * (self._blocks + 1)), _LEAST_PLACES) - 1

    def _best(self) -> set[int]:
        if self._blocks <= self._capacity():
            return set(range(self._blocks))
        return set(self._votes().topk(self._capacity()).indices.tolist())

    def _summarise(self, keys: Tensor) -> None:
        if keys.shape[1]:
            new = self._selector.summarise(torch.unflatten(keys, 1, (-1, self._size)))
            self._summaries = torch.cat(
                [new] if self._summaries is None else [self._summaries, new], 1
            )

    def _votes(self) -> Tensor:
        """The share of their attention that the latest queries would give to each block."""
        assert self._summaries is not None
        queries = self._queries.reshape(len(self._summaries), -1, self._queries.shape[2]).float()
        parts = self._summaries.chunk(_SCORING_PARTS, 1)
        scores = torch.cat([self._selector.score(queries, part) for part in parts], 2)
        if scores.shape != (expected := (*queries.shape[:2], self._blocks)):
            raise ValueError(
                f"{type(self._selector).__name__} gave scores of the shape {tuple(scores.shape)}, "
                f"not {expected}: heads, queries and blocks"
            )
        votes = scores.float().softmax(2).sum((0, 1)).nan_to_num()
        # A model that copies from a block reads on into the next before it can choose again.
        votes[1:] = votes[1:].maximum(votes[:-1] * _FOLLOWING)
        votes[0] = votes[-_LATEST_BLOCKS:] = torch.inf
        return votes
