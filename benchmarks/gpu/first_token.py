"""A first token after a hit, with a layer-wise load and with an ordinary one.

The model has the shape of Llama 3.2 1B and random weights, so it needs no download.
"""

import statistics
import time
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.report import print_table
from ucmd import Client, KVCache
from ucmd.ctl.private_daemon import private_daemon
from ucmd.engine_shims.transformers import CachedModel

_DEVICE = "cuda"
_SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_CACHED_TOKENS = 16384
_NEW_TOKENS = (16, 256, 1024)
_PASSES = 5


def _model() -> Any:
    config = transformers.LlamaConfig(
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=1 << 15, **_SHAPE
    )
    with torch.device(_DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _tokens(count: int) -> torch.Tensor:
    return torch.randint(3, 32000, (1, count), device=_DEVICE)


class _FirstToken:
    """A streamer. It is given the prompt and then the token, before the new blocks are stored."""

    def put(self, tokens: torch.Tensor) -> None:
        self.at = time.perf_counter()

    def end(self) -> None:
        pass


def _seconds(cached: CachedModel, prefix: torch.Tensor, new_tokens: int, by_layer: bool) -> float:
    ids, streamer, load = torch.cat([prefix, _tokens(new_tokens)], 1), _FirstToken(), KVCache.load

    def load_as_told(*arguments: Any, **options: Any) -> Any:
        transfer = load(*arguments, **options | {"layer_wise": by_layer})
        assert transfer.wait_granted() == by_layer
        return transfer

    with mock.patch.object(KVCache, "load", load_as_told):
        start = time.perf_counter()
        cached.generate(ids, max_new_tokens=1, streamer=streamer)
    assert cached.last_reuse.loaded_tokens == prefix.shape[1], cached.last_reuse
    return streamer.at - start


def main() -> None:
    transformers.logging.set_verbosity_error()
    prefix, rows = _tokens(_CACHED_TOKENS), []
    dram = str(max(_CACHED_TOKENS << 18, 256 << 20))  # Eight times the prefix.
    with private_daemon("--dram", dram) as socket, Client(socket, required=True) as client:
        cached = CachedModel(_model(), client)
        cached.generate(prefix, max_new_tokens=1)
        for new_tokens in _NEW_TOKENS:
            seconds = partial(_seconds, cached, prefix, new_tokens)
            passes = [(seconds(False), seconds(True)) for _ in range(_PASSES + 1)][1:]
            times = [1e3 * statistics.median(each) for each in zip(*passes, strict=True)]
            rows.append([str(new_tokens), *(f"{each:.1f}" for each in times)])
    print_table(("New tokens", "Ordinary load, ms", "Layer-wise, ms"), rows)


if __name__ == "__main__":
    main()
