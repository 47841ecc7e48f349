"""Says which heads of a pool a rank has, so that servers of other parallel sizes share."""

import re
from collections.abc import Iterator
from typing import Any

from sglang.srt.runtime_context import process_model_config

_HEAD_COUNTS = re.compile("key_value_heads|kv_head|attention_groups")


def first_head(heads: int, rank: int, ranks: int) -> int:
    """For a pool of the model itself, not of a draft, with so many KV heads on each rank.

    Ranks with one head each may be replicas. If the model's layers could differ in that, each rank
    is taken to have its own. The model then seems to have more heads at each size, and shares with
    no other size.
    """
    if heads > 1 or ranks == 1:
        return rank * heads
    model = process_model_config()
    counts = {model.get_num_kv_heads(1), *_head_counts(model.hf_text_config.to_dict())}
    total = counts.pop()
    return rank if counts or ranks % total else rank // (ranks // total)


def _head_counts(value: Any, name: str = "") -> Iterator[int]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _head_counts(inner, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _head_counts(inner, name)
    elif type(value) is int and value > 0 and _HEAD_COUNTS.search(name):
        yield value
