"""Has vLLM keep recurrent states within a prompt, so that it can hit under another suffix.

A state exists only where a prefill step ends, and by default vLLM keeps just the prompt's last.
It also stops and keeps one at a request's `shared_prefix_boundary`, which is moved along here.
"""

from typing import Any


class Checkpoints:
    """They lie 1, 2, 4, ... blocks before the last, so a hit loses at most a suffix's length."""

    def __init__(self, request: Any, last_block: int, block_tokens: int) -> None:
        self._request = request
        blocks = (last_block - (1 << power) for power in range(last_block.bit_length()))
        stops = {request.shared_prefix_boundary, *(block * block_tokens for block in blocks)}
        self._stops = sorted(stops, reverse=True)

    def advance(self, computed_tokens: int) -> bool:
        """Sets the next stop, and returns whether there is one."""
        while self._stops and self._stops[-1] <= computed_tokens:
            self._stops.pop()
        if self._stops:
            self._request.shared_prefix_boundary = self._stops[-1]
        return bool(self._stops)
