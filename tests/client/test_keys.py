"""Block hashes."""

import hashlib
import os
import sys

import numpy as np
import pytest
import torch

from support.daemon import run
from ucmd import block_hashes


def test_a_key_covers_every_token_up_to_its_blocks_end():
    tokens = list(range(100))
    keys = block_hashes(tokens, 16)
    assert len(keys) == len(set(keys)) == 6
    assert block_hashes(tokens[:40], 16) == keys[:2]
    changed = block_hashes([*tokens[:20], -1, *tokens[21:]], 16)
    assert changed[0] == keys[0]
    assert not set(changed[1:]) & set(keys)
    assert len(block_hashes([], 16)) == len(block_hashes([1], 16)) == 0


def test_lists_arrays_and_tensors_give_the_same_keys():
    keys = block_hashes(list(range(64)), 8)
    for tokens in (range(64), np.arange(64, dtype=np.uint16), torch.arange(64, dtype=torch.int32)):
        assert block_hashes(tokens, 8) == keys


def test_salts_and_block_sizes_share_no_key():
    variants = [block_hashes(range(32), 16, salt=salt) for salt in (None, "", b"", "a", b"a")]
    variants.append(block_hashes(range(32), 32))
    assert len({key for keys in variants for key in keys}) == 11


def test_keys_follow_the_documented_scheme_in_every_process():
    def field(kind, value):
        return kind + len(value).to_bytes(8, "little") + value

    root = hashlib.sha256(field(b"V", b"ucmd block hashes 1") + field(b"S", b"x")).digest()
    tokens = (7).to_bytes(8, "little") + (9).to_bytes(8, "little")
    expected = hashlib.sha256(field(b"P", root) + field(b"T", tokens)).hexdigest()[:32]
    script = "import ucmd; print(ucmd.block_hashes([7, 9], 2, salt='x')[0].hex())"
    for seed in ("1", "2"):
        printed = run([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed})
        assert printed.stdout.strip() == expected


def test_keys_slice_like_a_list():
    keys = block_hashes(range(10), 1)
    listed = list(keys)
    for part in (slice(3, 7), slice(-2, None), slice(8, 2), slice(None, None, -3), slice(50, 60)):
        assert list(keys[part]) == listed[part]
    assert (keys[-1], keys[2:][3:].parent, keys[:4].parent) == (listed[9], listed[4], None)
    assert keys[:4] + keys[4:] == listed


@pytest.mark.parametrize(
    ("tokens", "block_tokens", "complaint"),
    [([1.5], 1, "integers"), ([[1, 2]], 1, "one dimension"), ([1], 0, "at least 1")],
)
def test_bad_tokens_are_refused(tokens, block_tokens, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        block_hashes(tokens, block_tokens)
