"""Checks of a technique against the model itself, and a meter of tensors' memory."""

import copy
import weakref

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.tiny_model import TOLERANCE, distance, generate, logits


def exact(cached, ids, technique, new_tokens=4, **options):
    """Checks that the technique gives the model's own logits, and returns what the cache did."""
    ours = generate(cached, ids, new_tokens, technique=technique, **options)
    assert distance(logits(ours), logits(generate(cached.model, ids, new_tokens))) <= TOLERANCE
    return cached.last_reuse


def with_attention(model, function):
    """A copy of the model whose attention is `function(layer, queries, keys, values, scale)`."""

    def attention(module, queries, keys, values, mask, scaling, **_):
        group = queries.shape[1] // keys.shape[1]
        keys, values = (each[0].repeat_interleave(group, 0) for each in (keys, values))
        result = function(module.layer_idx, queries[0], keys, values, scaling)
        return result.transpose(0, 1)[None], None

    transformers.AttentionInterface.register("reference", attention)
    reference = copy.deepcopy(model)
    reference.config._attn_implementation = "reference"
    return reference


def replayed(model, output, **inputs):
    """The logits that one pass of `model` gives for the steps of a generation."""
    with torch.no_grad():
        every = model(output.sequences[:, :-1], **inputs).logits
    return every[0, -len(output.logits) :, None].numpy()


def at_steps(actions):
    """Options for `generate` that call `actions[n]` once n tokens have been chosen."""
    steps = iter(range(1, 1 << 30))

    def processor(ids, scores):
        actions.get(next(steps), lambda: None)()
        return scores

    return {"logits_processor": [processor]}


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of every storage that torch makes within it, until that is freed."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if storage.data_ptr() not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def _storages(values):
    return [v.untyped_storage() for v in tree_leaves(values) if isinstance(v, torch.Tensor)]


def kv_bytes(model, tokens):
    config = model.config
    return tokens * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
