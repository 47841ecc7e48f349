"""Measures compression on SmolLM2's real KV in bfloat16, on one core."""

import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from benchmarks.first_token import MODEL
from benchmarks.report import print_table, wants_quick_run
from ucmd.backends.compression import compress, expand
from ucmd.ipc.text import format_size

_PASSES = 5


def kv_of(tokens: int) -> torch.Tensor:
    """As [K or V of a layer, head, token, channel], for the start of Python's own manual."""
    ids = transformers.AutoTokenizer.from_pretrained(MODEL).encode(topics["compound"])[:tokens]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    with torch.inference_mode():
        layers = model(torch.tensor([ids]), logits_to_keep=1).past_key_values.layers
    return torch.cat([half for layer in layers for half in (layer.keys, layer.values)])


def rows(kv: torch.Tensor) -> Iterator[tuple[str, ...]]:
    for block_tokens in (16, 128):
        blocks = [
            part.contiguous().view(torch.uint8).flatten().numpy()
            for part in kv.split(block_tokens, dim=2)
        ]
        copies, seconds = list(map(np.zeros_like, blocks)), []
        for _ in range(_PASSES):
            start = time.perf_counter()
            packed = [compress([block.data]) for block in blocks]
            middle = time.perf_counter()
            for data, copy in zip(packed, copies, strict=True):
                expand(memoryview(data), [copy.data])
            seconds.append((middle - start, time.perf_counter() - middle))
        assert np.array_equal(blocks, copies)
        speeds = (f"{speed:.2f} GB/s" for speed in kv.nbytes / 1e9 / np.median(seconds, axis=0))
        yield format_size(blocks[0].nbytes), f"{kv.nbytes / sum(map(len, packed)):.2f}", *speeds


if __name__ == "__main__":
    print_table(
        ("Block", "Ratio", "Compress", "Expand"),
        rows(kv_of(128 if wants_quick_run(__doc__) else 2048)),
    )
