"""Replays traces over several hosts, through the proxy's router and through round robin.

Each request becomes a JSON body with 4 bytes of text for each token, and the router sees only that.
Each host's share of the trace is then replayed through the daemon's cache, under `lru`.
"""

import argparse
import gzip
import heapq
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.report import print_table
from ucmd import _native
from ucmd.proxy.prompt import Prompt, read_fields, read_prompt
from ucmd.proxy.router import Router

Request = dict[str, Any]

_BLOCK_BYTES = 512 * 4
_PAGE_BYTES = 4096
_LOAD_BOUND = 1.25
# How long a request is in flight, for each token of its reply.
_PACES_MS = {"one at a time": 0, "overlapping": 25}


def read_requests(path: Path) -> list[Request]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def as_prompt(request: Request) -> Prompt:
    text = b"".join([(b"%d" % block).ljust(_BLOCK_BYTES) for block in request["hash_ids"]])
    return read_prompt(read_fields(b'{"model":"any","prompt":"%s"}' % text))


def route(
    requests: Sequence[Request], prompts: Sequence[Prompt], hosts: int, token_ms: float
) -> list[int]:
    """Returns the host of each request."""
    router = Router([[str(host)] for host in range(hosts)], _LOAD_BOUND)
    in_flight: list[tuple[float, int]] = []
    chosen = []
    for request, prompt in zip(requests, prompts, strict=True):
        now = request["timestamp"]
        while in_flight and in_flight[0][0] <= now:
            router.end(router.engines[heapq.heappop(in_flight)[1]])
        chosen.append(int(router.begin(prompt, router.engines).url))
        heapq.heappush(in_flight, (now + token_ms * request["output_length"], chosen[-1]))
    return chosen


def hit_ratio(requests: Sequence[Request], chosen: Sequence[int], capacity_blocks: int) -> float:
    traces = {host: _native.Trace() for host in set(chosen)}
    for request, host in zip(requests, chosen, strict=True):
        traces[host].add(request["timestamp"], b"", 0, 0, request["hash_ids"])
    hits = 0
    for trace in traces.values():
        replay = _native.Replay(trace, "lru", capacity_blocks, _PAGE_BYTES, None, True)
        replay.advance(trace.requests)
        hits += replay.hit_blocks
    return hits / sum(trace.requested_blocks for trace in traces.values())


def _rows(path: Path, hosts: int, percent: float) -> Iterator[list[str]]:
    requests = read_requests(path)
    prompts = list(map(as_prompt, requests))
    unique = {block for request in requests for block in request["hash_ids"]}
    capacity = max(1, int(len(unique) * percent / 100))
    baseline = hit_ratio(requests, [n % hosts for n in range(len(requests))], capacity)
    for pace, token_ms in _PACES_MS.items():
        chosen = route(requests, prompts, hosts, token_ms)
        ratio = hit_ratio(requests, chosen, capacity)
        busiest = max(Counter(chosen).values()) * hosts / len(requests)
        yield [
            *(path.name.partition(".")[0], pace, f"{baseline:.3f}", f"{ratio:.3f}"),
            f"{ratio / baseline:.2f}" if baseline else "-",
            f"{busiest:.2f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, help="in Mooncake's format, or gzipped")
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--percent", type=float, default=5, help="of the unique blocks, per host")
    options = parser.parse_args()
    for path in options.traces:
        if not path.is_file():
            parser.error(f"there is no file {path}")
    print_table(
        ["Trace", "Requests", "Round robin", "Router", "Gain", "Busiest host's share"],
        (row for path in options.traces for row in _rows(path, options.hosts, options.percent)),
    )


if __name__ == "__main__":
    main()
