"""Times SmolLM2's first token with two `vllm serve` processes and an OpenAI client.

The first server computes three prompts cold. The second is then asked each of them twice: it loads
the prompt from ucmd, and then finds it in vLLM's own prefix cache. Its pool is too small to keep a
prompt through the other two, so this can be repeated.
"""

import statistics
import time

import numpy as np

from benchmarks.report import print_table, wants_quick_run
from benchmarks.vllm.server import Server, cached_tokens
from ucmd.ctl.private_daemon import private_daemon

_HITS = "vllm:external_prefix_cache_hits_total"


def first_token(server: Server, prompt: list[int]) -> tuple[float, int]:
    """The seconds, and the tokens that were cached."""
    start = time.perf_counter()
    completion = server.complete(prompt)
    return time.perf_counter() - start, cached_tokens(completion)


def miss(server: Server, prompt: list[int]) -> float:
    seconds, cached = first_token(server, prompt)
    if cached:
        raise RuntimeError(f"expected a miss, not {cached} cached tokens")
    return seconds


def two_hits(server: Server, prompt: list[int]) -> tuple[float, float]:
    before = server.counter(_HITS)
    (shared, loaded), (own, found) = first_token(server, prompt), first_token(server, prompt)
    external = server.counter(_HITS) - before
    if not 0 < loaded == found == external:
        raise RuntimeError(f"expected a whole hit in each cache, not {loaded, found, external}")
    return shared, own


def main() -> None:
    tokens, rounds = (200, 1) if wants_quick_run(__doc__) else (3000, 7)
    prompts = np.random.default_rng(0).integers(100, 40_000, (3, tokens)).tolist()
    with (
        private_daemon("--dram", "1G") as socket,
        Server(socket) as first,
        Server(socket, kv_bytes=256 << 20) as second,
    ):
        for server in (first, second):  # It is too short to be stored, and pages the weights in.
            server.wait_until_started().complete(range(100, 110))
        misses = [miss(first, prompt) for prompt in prompts]
        times = [misses, *zip(*(two_hits(second, each) for each in prompts * rounds), strict=True)]
    cold, shared, own = medians = list(map(statistics.median, times))
    names = ("Cold", "Through ucmd", "vLLM's own prefix cache")
    print_table(
        [f"First token of {tokens:,}", "Median, s", "Range, s", "Samples"],
        (
            [name, f"{median:.2f}", f"{min(each):.2f} to {max(each):.2f}", str(len(each))]
            for name, median, each in zip(names, medians, times, strict=True)
        ),
    )
    print(f"Cold / ucmd: {cold / shared:.1f}. ucmd / own cache: {shared / own:.2f}.")


if __name__ == "__main__":
    main()
