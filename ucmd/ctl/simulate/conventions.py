"""What published traces leave unsaid: the length of their blocks, and what a turn continues."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

MOONCAKE_BLOCK_TOKENS = 512
_AGREEMENT = 0.9  # Of the lines. A few are often cut short, or miscounted.


class BlockLengths:
    """Finds the power of two at which most lines' `input_length` gives their number of ids."""

    def __init__(self) -> None:
        self._lines = 0
        self._fits: Counter[int] = Counter()

    def add(self, tokens: object, blocks: int) -> None:
        if not blocks or not isinstance(tokens, int | float) or not 0 < tokens < 1 << 40:
            return
        self._lines += 1
        below = 1 << max(int(tokens / blocks).bit_length() - 1, 0)
        # Some traces give an id to the last, partial block, and some do not.
        lengths = {below, 2 * below, MOONCAKE_BLOCK_TOKENS}
        self._fits.update(each for each in lengths if abs(tokens / each - blocks) < 1)

    def likeliest(self) -> int:
        fitting = [each for each, lines in self._fits.items() if lines >= _AGREEMENT * self._lines]
        if not fitting or MOONCAKE_BLOCK_TOKENS in fitting:
            return MOONCAKE_BLOCK_TOKENS
        return max(fitting, key=self._fits.__getitem__)


def requests_of_conversation(whole: dict[str, Any], number: int) -> Iterator[dict[str, Any]]:
    """kv-cache-tester has an object for each conversation, with its subagents' inside it."""
    is_local = whole.get("hash_id_scope", "local") == "local"
    for request in whole["requests"]:
        if isinstance(request, dict) and isinstance(request.get("requests"), list):
            yield from requests_of_conversation({**whole, "requests": request["requests"]}, number)
            continue
        ids = request.get("hash_ids") if isinstance(request, dict) else None
        if not isinstance(ids, list) or not isinstance(request.get("t", 0), int | float):
            raise ValueError("each of its requests needs hash_ids, and t in seconds")
        if is_local:
            ids = [hash((number, each)) if isinstance(each, int | float) else each for each in ids]
        yield {
            "timestamp": 1000 * request.get("t", 0),
            "block_tokens": whole.get("block_size"),
            "input_length": request.get("in"),
            "output_length": request.get("out"),
            "hash_ids": ids,
        }


class _Turn(NamedTuple):
    hash_ids: list[Any]
    milliseconds: float


class Sessions:
    """As in AIPerf, a later turn may list only its new blocks, and a delay for its time."""

    def __init__(self) -> None:
        self._latest: dict[str, _Turn] = {}

    def whole(self, request: dict[str, Any], timestamp: float, delay: float) -> _Turn:
        turn, session = _Turn(request["hash_ids"], timestamp), request.get("session_id")
        if session is None:
            return turn
        before = self._latest.get(repr(session))
        if before and "delay" in request and request.get("timestamp") is None:
            is_whole = turn.hash_ids[:1] == before.hash_ids[:1]
            earlier = [] if is_whole else before.hash_ids
            turn = _Turn(earlier + turn.hash_ids, before.milliseconds + delay)
        self._latest[repr(session)] = turn
        return turn
