"""A block's description is the `BlockStored` event that its engine would publish for it alone.

In vLLM and in SGLang, each list in such an event has a part for every block. So events can be cut
and joined without knowing their fields.
"""

from collections.abc import Iterable, Iterator
from typing import Any

Fields = dict[str, Any]

_PARENT, HASHES = "parent_block_hash", "block_hashes"


def fields_of(event: Any) -> Fields:
    """Those that differ from their defaults, as plain values."""
    import msgspec  # Both engines bring it.

    fields: Fields = msgspec.to_builtins(event, builtin_types=(bytes,))
    del fields["type"]
    fields.pop("session_id", None)  # A block outlives the session that first used it.
    return fields


def cut(chain: Fields, blocks: int, position: int) -> Fields:
    """One block of an event that has so many."""
    fields = dict(chain)
    for name, value in chain.items():
        if isinstance(value, list):
            size = len(value) // blocks
            fields[name] = value[position * size : (position + 1) * size]
    if position:
        fields[_PARENT] = chain[HASHES][position * len(fields[HASHES]) - 1]
    return fields


def join(blocks: Iterable[Fields]) -> Iterator[Fields]:
    """Makes one event of each run of blocks that follow each other. It changes their fields."""
    run: Fields = {}
    for block in blocks:
        if run and _continues(run, block):
            for name, value in block.items():
                if isinstance(value, list):
                    run[name] += value
        else:
            if run:
                yield run
            run = block
    if run:
        yield run


def _continues(run: Fields, block: Fields) -> bool:
    if block[_PARENT] != run[HASHES][-1] or block.keys() != run.keys():
        return False
    return all(
        isinstance(run[name], list) if isinstance(value, list) else value == run[name]
        for name, value in block.items()
        if name != _PARENT
    )
