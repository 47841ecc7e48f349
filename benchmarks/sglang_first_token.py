"""Times SmolLM2's first token in SGLang: cold, through ucmd, and from its own radix tree.

A flush empties the tree before each hit through ucmd, and the same prompt then hits in the tree.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from engines.sglang.server import Server

from benchmarks.report import print_table, wants_quick_run
from ucmd.ctl.private_daemon import private_daemon

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The Triton backend is interpreted on a CPU, and would hide any cost of the cache.
_FLAGS = "--page-size", 64, "--attention-backend", "torch_native", "--max-total-tokens", 8192


def first_token(server: Server, prompt: list[int], source: str | None) -> float:
    start = time.perf_counter()
    reply = server.generate(prompt, new_tokens=1)
    seconds = time.perf_counter() - start
    found = reply.details[source] if source and reply.details else reply.cached
    if found != (len(prompt) // 64 * 64 if source else 0):
        raise RuntimeError(f"expected a hit from {source}, not {reply.details}")
    return seconds


def main() -> None:
    tokens, rounds = (200, 1) if wants_quick_run(__doc__) else (3000, 15)
    prompt = np.random.default_rng(0).integers(100, 40_000, tokens).tolist()
    with contextlib.ExitStack() as stack:
        daemon = SimpleNamespace(socket=stack.enter_context(private_daemon("--dram", "1G")))
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        server = Server(daemon, MODEL, log, *_FLAGS, fixed_weights=True)
        stack.callback(server.kill)
        server.wait_until_serving()
        server.generate(list(range(100, 110)))  # It pages the weights in.
        cold, shared, own = [first_token(server, prompt, None)], [], []
        for _ in range(rounds):
            server.flush()
            shared.append(first_token(server, prompt, "storage"))
            own.append(first_token(server, prompt, "device"))
    rows = {"Cold": cold, "Through ucmd": shared, "SGLang's own radix tree": own}
    print_table(
        [f"First token of {tokens:,}", "Median, s", "Range, s", "Samples"],
        (
            [name, f"{statistics.median(t):.2f}", f"{min(t):.2f} to {max(t):.2f}", str(len(t))]
            for name, t in rows.items()
        ),
    )
    ratio = statistics.median(shared) / statistics.median(own)
    print(f"ucmd / own tree: {ratio:.2f}")


if __name__ == "__main__":
    main()
