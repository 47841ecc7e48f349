"""Why MLA on a CPU needs vLLM's rotary kernel turned off. No cache has a part in it."""

import pytest
import torch
from vllm import _custom_ops

TOKENS, HEADS, SIZE, PREFIX = 12, 4, 64, 8


def rotated(queries, start):
    torch.manual_seed(0)
    cosines_and_sines, queries = torch.rand(TOKENS, SIZE), queries[start:].clone()
    positions = torch.arange(start, TOKENS)
    _custom_ops.rotary_embedding(positions, queries, None, SIZE, cosines_and_sines, False)
    return queries


@pytest.mark.parametrize(
    ("shape", "sound"), [((TOKENS, HEADS * SIZE), True), ((TOKENS, HEADS, SIZE), False)]
)
def test_given_the_shape_that_mla_passes_it_depends_on_where_a_prefill_begins(shape, sound):
    queries = torch.randn(shape)
    assert torch.equal(rotated(queries, 0)[PREFIX:], rotated(queries, PREFIX)) == sound
