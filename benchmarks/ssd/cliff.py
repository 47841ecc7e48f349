"""Runs conversations whose working set is 8 times DRAM, with SmolLM2 answering."""

import contextlib
import os
import random
import time

import numpy as np
import torch
import transformers

from benchmarks.report import print_table, wants_quick_run
from benchmarks.ssd.host import daemon_with
from ucmd import Client
from ucmd.engine_shims.transformers import CachedModel

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # Layers, K and V, heads, head size, float32.
_FIRST_TOKENS, _TURN_TOKENS, _ANSWER_TOKENS = 192, 28, 4


class Cache:
    """One daemon, and what the conversations have cost with it."""

    def __init__(self, stack: contextlib.ExitStack, model: object, dram: int, ssd: int) -> None:
        daemon = stack.enter_context(daemon_with(dram, ssd))
        self._model = CachedModel(model, stack.enter_context(Client(daemon.socket, required=True)))
        self.tokens = self.hit_tokens = self.requests = 0
        self.seconds = 0.0

    def answer(self, prompt: list[int]) -> list[int]:
        ids = torch.tensor([prompt])
        started = time.perf_counter()
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=_ANSWER_TOKENS,
            max_new_tokens=_ANSWER_TOKENS,
            do_sample=False,
        )
        self.seconds += time.perf_counter() - started
        self.requests += 1
        self.tokens += len(prompt)
        self.hit_tokens += self._model.last_reuse.loaded_tokens
        return list(output[0].tolist())

    @property
    def hit_ratio(self) -> float:
        return self.hit_tokens / self.tokens


def converse(caches: list[Cache], users: int, turns: int) -> None:
    """Each request goes to every cache, so a change in the machine's speed affects all alike."""
    choose, words = random.Random(0), np.random.default_rng(0)
    histories = [words.integers(100, 40_000, _FIRST_TOKENS).tolist() for _ in range(users)]
    for _ in range(turns):
        for user in choose.sample(range(users), users):
            prompt = histories[user] + words.integers(100, 40_000, _TURN_TOKENS).tolist()
            answers = {cache: cache.answer(prompt) for cache in choose.sample(caches, len(caches))}
            if answers[caches[0]] != answers[caches[1]]:
                raise AssertionError("the answer from SSD differs from the answer from DRAM")
            histories[user] = answers[caches[0]]


def main() -> None:
    users, turns = (3, 2) if wants_quick_run(__doc__) else (16, 5)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    size = users * (_FIRST_TOKENS + turns * (_TURN_TOKENS + _ANSWER_TOKENS)) * _TOKEN_BYTES
    setups = {
        "All in DRAM": (2 * size, 0),
        "An eighth in DRAM, and the SSD": (size // 8, 2 * size),
        "An eighth in DRAM alone": (size // 8, 0),
    }
    with contextlib.ExitStack() as stack:
        caches = [Cache(stack, model, *each) for each in setups.values()]
        converse(caches, users, turns)
    print_table(
        ("Cache", "Hit ratio", "Requests a second", "Of all in DRAM"),
        (
            (
                name,
                f"{cache.hit_ratio:.3f}",
                f"{cache.requests / cache.seconds:.2f}",
                f"{caches[0].seconds / cache.seconds:.2f}",
            )
            for name, cache in zip(setups, caches, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
