"""Serves concurrent conversations from two vLLM servers, with no connector and with each cache."""

import argparse
import contextlib
import math
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from benchmarks.serving import traffic
from benchmarks.serving.contenders import CACHES, NO_CACHE, Cache, Pair
from benchmarks.serving.measure import Run, measure, side_by_side
from benchmarks.serving.model import Model, describe, save_small_llama
from benchmarks.serving.tables import Result, print_results
from benchmarks.serving.traffic import SERVERS, Conversation, Shape

_QUICK = {"conversations": 20, "turns": 2, "reply": 2, "concurrency": 4, "rounds": 3}
_LARGEST_BLOCK = (
    256  # Tokens. vLLM chooses the size, and a conversation's last block is partly empty.
)
_WAVES = 4  # A timed run that never repeats has this many times --concurrency requests.


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.serving", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to show that it works")
    parser.add_argument("--model", help="a hub id or a folder (default: a small random Llama)")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    numbers = {
        "conversations": (64, SERVERS, "that are open at once"),
        "turns": (4, 2, "in each conversation"),
        "first_message": (384, 1, "mean tokens"),
        "later_message": (128, 1, "mean tokens"),
        "reply": (8, 2, "tokens"),
        "concurrency": (16, SERVERS, "requests in flight, half at each server"),
        "overflow": (4.0, 1, "the conversations' KV, in multiples of the two servers' own caches"),
        "memory": (1.25, 0.01, "the shared cache's memory, in multiples of the conversations' KV"),
        "rounds": (20, 3, "in which CPU times are compared"),
    }
    for name, (default, _, text) in numbers.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help=f"{text} ({default})")
    parser.add_argument(
        "--vllm",
        action="extend",
        type=shlex.split,
        default=[],
        help="more arguments for every server, as in --vllm='--block-size 64'",
    )
    if parser.parse_args(arguments).quick:
        parser.set_defaults(**_QUICK)
    options = parser.parse_args(arguments)
    for name, (_, least, _) in numbers.items():
        if not least <= (value := getattr(options, name)) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
    if options.concurrency % SERVERS:
        parser.error(f"--concurrency must be even, not {options.concurrency}")
    return options


class Benchmark:
    def __init__(self, options: argparse.Namespace, model: Model) -> None:
        self._options, self._model = options, model
        self._random = np.random.default_rng(0)
        shape = Shape(*(getattr(options, name) for name in Shape._fields))
        self.plan = traffic.conversations(shape, model.vocabulary, self._random)
        lengths = list(map(traffic.final_tokens, self.plan))
        self._tokens = sum(lengths)
        self.memory_bytes = int(options.memory * self._tokens * model.token_bytes)
        self._longest = math.ceil(max(lengths) / _LARGEST_BLOCK) * _LARGEST_BLOCK
        self._pool_tokens = self._tokens / options.overflow / SERVERS
        if self._pool_tokens < self._longest + _LARGEST_BLOCK:
            sys.exit(
                f"a server's cache of {self._pool_tokens:,.0f} tokens is too small for a "
                f"conversation of {max(lengths):,}; raise --conversations or lower --overflow"
            )
        self._new_prompts = self.never_repeating(_WAVES)

    def run(self) -> None:
        """At most two pairs of servers exist at a time, so a GPU needs room for four."""
        results = {}
        with self.pair(NO_CACHE) as plain:
            for name in CACHES:
                _tell(f"Measuring {name}")
                with self.cache(name) as cache, self.pair(cache) as pair:
                    self.warm_up(pair, plain)
                    hits = self._hits(pair)
                    result = self._alone(pair)._replace(hits=hits)
                    _tell("  Beside servers with no connector")
                    results[name] = result._replace(rounds=list(self._rounds(pair, plain)))
            _tell("Measuring own caches that hold everything")
            with self.pair(NO_CACHE, self._longest * (len(self.plan) + 1)) as large:
                self.warm_up(large)
                _tell("  Conversations")
                unbounded = self.measure(large, traffic.on_one_server_each(self.plan))
            _tell("Measuring no connector")
            uncached = self._alone(plain)
            self._print_setting(plain)
        if not any(reply.cached_tokens for reply in unbounded.replies):
            sys.exit("no turn could hit even a cache that holds everything; raise --first-message")
        print_results(uncached, unbounded, results, self._model.token_bytes)

    def cache(self, name: str) -> contextlib.AbstractContextManager[Cache]:
        return CACHES[name](self.memory_bytes)

    def pair(self, cache: Cache, pool_tokens: float | None = None) -> Pair:
        pool_bytes = int((pool_tokens or self._pool_tokens) * self._model.token_bytes)
        flags = ["--max-model-len", str(self._longest), *self._options.vllm]
        return Pair(self._model, pool_bytes, flags, cache)

    def warm_up(self, *pairs: Pair) -> None:
        for pair in pairs:
            pair.wait_until_ready(self._longest - 1)
        side_by_side(pairs, self.never_repeating(), self._options.concurrency)

    def measure(self, pair: Pair, plan: Sequence[Conversation]) -> Run:
        return measure(pair, plan, self._options.concurrency)

    def never_repeating(self, waves: int = 1) -> list[Conversation]:
        count = waves * self._options.concurrency
        return traffic.never_repeating(self.plan, count, self._model.vocabulary, self._random)

    def _alone(self, pair: Pair) -> Result:
        """The conversations come first, so that the rest meets a cache that is already in use."""
        _tell("  Conversations")
        conversations = self.measure(pair, self.plan)
        _tell("  Traffic that never repeats")
        return Result(conversations, self.measure(pair, self._new_prompts))

    def _hits(self, pair: Pair) -> list[float]:
        """Of prompts as long as the longest conversation, with one token left to compute."""
        shape = self._options.rounds, self._longest - _LARGEST_BLOCK + 1
        prompts = np.random.default_rng(1).integers(self._model.vocabulary, size=shape)
        return list(map(pair.first_token_on_a_hit, prompts.tolist()))

    def _rounds(self, pair: Pair, plain: Pair) -> Iterator[list[Run]]:
        for number in range(self._options.rounds):
            order = -1 if number % 2 else 1  # Each gets its requests first in half of them.
            plan = self.never_repeating()
            yield side_by_side([pair, plain][::order], plan, self._options.concurrency)[::order]

    def _print_setting(self, pair: Pair) -> None:
        options, pool = self._options, int(pair.setting("kv_cache_size_tokens"))
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
        print(
            f"{options.model or 'A small random Llama'} in {options.dtype} on {device}. "
            f"{options.conversations} conversations of {options.turns} turns, with "
            f"{options.concurrency} requests in flight. They grow to {self._tokens:,} tokens, "
            f"{self._tokens / pool / SERVERS:.1f} times the servers' own caches of {pool:,} each, "
            f"in blocks of {pair.setting('block_size')}.\n"
        )


def _tell(what: str, start: float = time.monotonic()) -> None:
    print(f"[{time.monotonic() - start:3.0f} s] {what}", file=sys.stderr, flush=True)


def main() -> None:
    options = parse()
    # The servers are in sessions of their own, and would outlive a signal that skips the clean-up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="ucmd-model-") as folder:
        name = options.model or save_small_llama(Path(folder))
        Benchmark(options, describe(name, options.dtype)).run()


if __name__ == "__main__":
    main()
