"""Where in a prompt a recurrent state is kept. One is far larger than a block of keys."""

_CLOSEST_TOKENS = 128
_PER_DOUBLING = 4


def checkpoints(after: int, last: int, block_tokens: int) -> list[int]:
    """The lengths, in blocks, above `after` at which to keep the state. `last` is always one.

    The gaps grow with the length, so a shared prefix loses at most 128 tokens or a fifth.
    """
    closest = max(_CLOSEST_TOKENS // block_tokens, 1)
    lengths, length, gap = [], closest, closest
    while length < last:
        lengths.append(length)
        if length >= 2 * _PER_DOUBLING * gap:
            gap *= 2
        length += gap
    return [length for length in (*lengths, last) if length > after]
