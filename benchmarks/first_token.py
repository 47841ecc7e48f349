"""Times SmolLM2's first token: cold, through the daemon, and from a cache in the same process.

Every time is that of a whole `generate` call for one token. The time through the daemon is that of
a fresh process's first request, and includes storing the new block.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import transformers

from benchmarks.report import print_table
from ucmd import Client, block_hashes
from ucmd.ctl.private_daemon import private_daemon
from ucmd.engine_shims.transformers import CachedModel
from ucmd.engine_shims.transformers.cache import CACHE_ARGUMENT
from ucmd.engine_shims.transformers.identity import Identifier

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHED_TOKENS, NEW_TOKENS, BLOCK_TOKENS = 4096, 16, 16
TOLERANCE = 1e-4
RESIDENT_REPEATS = 3

Result = TypeVar("Result")


class Run(NamedTuple):
    seconds: float
    logits: np.ndarray


def load_model(device: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    first_token(model.generate, prompt(0, device)[:, :NEW_TOKENS])  # Pages the weights in.
    return model


def prompt(ending: int, device: str) -> torch.Tensor:
    """Each ending follows the same prefix, so no reader finds another's new tokens cached."""
    prefix = np.random.default_rng(0).integers(100, 40_000, CACHED_TOKENS)
    suffix = np.random.default_rng(ending + 1).integers(100, 40_000, NEW_TOKENS)
    return torch.tensor(np.concatenate([prefix, suffix]), device=device)[None]


def first_token(generate: Callable[..., Any], ids: torch.Tensor, **options: Any) -> tuple[Run, Any]:
    start = time.perf_counter()
    output = generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=1,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    logits = output.logits[0].cpu().numpy()
    return Run(time.perf_counter() - start, logits), output[CACHE_ARGUMENT]


def writer(socket: Path, device: str) -> Run:
    """Stores the prefix, and returns a cold run of the whole prompt without ucmd."""
    model = load_model(device)
    with Client(socket, required=True) as client:
        first_token(CachedModel(model, client).generate, prompt(0, device)[:, :CACHED_TOKENS])
    return first_token(model.generate, prompt(0, device))[0]


def reader(socket: Path, device: str, ending: int) -> tuple[Run, float]:
    """A run through the daemon, and the seconds from an ordinary DynamicCache of the prefix."""
    model, ids = load_model(device), prompt(ending, device)
    with Client(socket, required=True) as client:
        cached = CachedModel(model, client)
        shared, cache = first_token(cached.generate, ids)
    if cached.last_reuse.loaded_tokens != CACHED_TOKENS:
        raise RuntimeError(f"expected to load {CACHED_TOKENS} tokens, but got {cached.last_reuse}")
    resident = transformers.DynamicCache(
        [(x.keys[:, :, :CACHED_TOKENS], x.values[:, :, :CACHED_TOKENS]) for x in cache.layers]
    )
    del cache
    seconds = [
        first_token(model.generate, ids, **{CACHE_ARGUMENT: copy.deepcopy(resident)})[0][0]
        for _ in range(RESIDENT_REPEATS)
    ]
    return shared, statistics.median(seconds)


def zeroed_control(socket: Path, device: str) -> Run:
    """A run that loads blocks of zeros, which are stored under a salt of their own."""
    model, ids = load_model(device), prompt(0, device)
    with Client(socket, required=True) as client:
        zeros = Identifier(model, client, BLOCK_TOKENS).identify().kv
        keys = block_hashes(ids[0, :CACHED_TOKENS], BLOCK_TOKENS, "zeroed")
        zeros.store(keys, [0] * len(keys)).wait()
        return first_token(CachedModel(model, client).generate, ids, salt="zeroed")[0]


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def report(cold: Run, readers: list[tuple[Run, float]], control: Run) -> None:
    shared, resident = [run.seconds for run, _ in readers], [seconds for _, seconds in readers]
    rows = {"Cold": [cold.seconds], "Through ucmd": shared, "Cache in the process": resident}
    print_table(
        ["First token", "Median, s", "Each process, s"],
        (
            [name, f"{statistics.median(times):.3f}", ", ".join(f"{each:.3f}" for each in times)]
            for name, times in rows.items()
        ),
    )
    error, zeroed = (np.abs(run.logits - cold.logits).max() for run in (readers[0][0], control))
    print(f"The largest logit error is {error:.1e}, and {zeroed:.1f} with zeroed blocks.")
    if not error <= TOLERANCE < zeroed:
        raise AssertionError(f"only zeroed blocks should move a logit by over {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--readers", type=int, default=3, help="how many processes load the prefix")
    options = parser.parse_args()
    if options.readers < 1:
        parser.error(f"--readers must be at least 1, not {options.readers}")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with private_daemon("--dram", "512M") as socket:
        cold = in_fresh_process(writer, socket, options.device)
        readers = [
            in_fresh_process(reader, socket, options.device, ending)
            for ending in range(options.readers)
        ]
        control = in_fresh_process(zeroed_control, socket, options.device)
    report(cold, readers, control)


if __name__ == "__main__":
    main()
