"""Turns the measurements into Markdown tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.report import print_table
from benchmarks.serving.measure import Estimate, Run, added_share

_HEADINGS = (
    *("Traffic", "Cache", "Prompt tokens hit", "Output tokens/s"),
    *("First token p50 / p99, ms", "Gap p50 / p99, ms", "CPU a request, servers + cache, ms"),
)


_RIVALRY = (
    "First token on a hit, median ms",
    "Added CPU time when nothing repeats, servers and cache",
    "Tokens hit in the conversations",
)


class Result(NamedTuple):
    conversations: Run
    never_repeating: Run
    rounds: Sequence[Sequence[Run]] = ()  # Of that too: this cache's run, and no connector's.
    hits: Sequence[float] = ()  # The seconds to a first token, in an idle server.


def print_results(
    plain: Result, unbounded: Run, caches: Mapping[str, Result], token_bytes: int
) -> None:
    results = {"No connector": plain, **caches}.items()
    rows = [
        *(_row("Conversations", name, each.conversations) for name, each in results),
        _row("Conversations", "Own caches that hold everything", unbounded),
        *(_row("Never repeats", name, each.never_repeating) for name, each in results),
    ]
    print_table(_HEADINGS, rows)
    for name, result in caches.items():
        checks = *_reuse(result.conversations, unbounded), *_cost(result.rounds, token_bytes)
        print_table([f"Check of {name}", "Result"], checks)
    if len(caches) > 1:
        headings = ["Against a rival", *caches]
        print_table(headings, zip(_RIVALRY, *map(_rivalry, caches.values()), strict=True))


def _rivalry(result: Result) -> list[str]:
    ours, theirs = zip(*result.rounds, strict=True)
    our_cpu = [sum(run.server_cpu) + run.cache_cpu for run in ours]
    added = added_share(our_cpu, [sum(run.server_cpu) for run in theirs])
    return [
        _milliseconds(np.median(result.hits)),
        _interval(added),
        f"{_hits(result.conversations):,}",
    ]


def _row(traffic: str, cache: str, run: Run) -> list[str]:
    cpu = np.divide([sum(run.server_cpu), run.cache_cpu], len(run.replies))
    return [
        traffic,
        cache,
        f"{_hits(run) / _prompt_tokens(run):.1%}",
        f"{_throughput(run):,.1f}",
        _percentiles([reply.first_token for reply in run.replies]),
        _percentiles([gap for reply in run.replies for gap in reply.gaps]),
        " + ".join(map(_milliseconds, cpu)),
    ]


def _reuse(ours: Run, unbounded: Run) -> Iterator[list[str]]:
    for what, of in ("Hits", _hits), ("Throughput", _throughput):
        share = of(ours) / of(unbounded)
        yield [f"{what}, against own caches that hold everything", f"{share:.1%}"]


def _cost(rounds: Sequence[Sequence[Run]], token_bytes: int) -> Iterator[list[str]]:
    ours, theirs = zip(*rounds, strict=True)
    our_cpu, their_cpu = (np.array([run.server_cpu for run in runs]) for runs in (ours, theirs))
    added = added_share(our_cpu.sum(axis=1), their_cpu.sum(axis=1))
    yield ["Servers' added CPU time when nothing repeats", _interval(added)]
    control = added_share(*their_cpu.T)
    yield ["Control: one server with no connector against the other", _interval(control)]
    cache = sum(run.cache_cpu for run in ours) / their_cpu.sum()
    yield ["The cache's own CPU time, against those servers'", f"{cache:.2%}"]
    stored = sum(run.stored_bytes for run in ours) / sum(map(_prompt_tokens, ours)) / token_bytes
    share = f"{stored:.0%}" if stored else "not known"
    yield ["KV that it stored meanwhile, against the prompts'", share]


def _hits(run: Run) -> int:
    return sum(reply.cached_tokens for reply in run.replies)


def _prompt_tokens(run: Run) -> int:
    return sum(reply.prompt_tokens for reply in run.replies)


def _throughput(run: Run) -> float:
    return sum(len(reply.tokens) for reply in run.replies) / run.seconds


def _interval(estimate: Estimate) -> str:
    return "{:+.1%} (95% interval {:+.1%} to {:+.1%})".format(*estimate)


def _percentiles(seconds: Sequence[float]) -> str:
    if not seconds:  # Each reply came in one chunk.
        return "none"
    return " / ".join(map(_milliseconds, np.percentile(seconds, [50, 99])))


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f}"
