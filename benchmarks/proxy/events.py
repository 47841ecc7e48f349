"""Replays a trace over several hosts, behind a router that hears of the GPUs alone, or of ucmd too.

Each host has an engine's prefix cache and a larger ucmd, both under LRU. The router scores a host
as llm-d does by default: 1 for each leading block on the GPU, and 0.8 for one in DRAM. Among the
hosts within the load bound it takes the best score, and then the least load. Events are not late.
"""

import argparse
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.proxy.routing import Request, read_requests
from benchmarks.report import print_table

_DRAM_WEIGHT = 0.8
_LOAD_BOUND, _SPARE_IN_FLIGHT = 1.25, 4
_TOKEN_MS = 25


class _Lru:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def prefix(self, blocks: Sequence[int]) -> int:
        return sum(1 for _ in itertools.takewhile(self._blocks.__contains__, blocks))

    def add(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # So that a prompt loses its tail first.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


def hit_ratio(requests: Sequence[Request], hosts: int, gpu: int, dram: int, weight: float) -> float:
    """`gpu` and `dram` are in blocks, and `weight` is what the router gives a block in DRAM."""
    caches = [(_Lru(gpu), _Lru(dram)) for _ in range(hosts)]
    loads, hits = [0] * hosts, 0
    in_flight: list[tuple[float, int]] = []
    for request in requests:
        now, blocks = request["timestamp"], request["hash_ids"]
        while in_flight and in_flight[0][0] <= now:
            loads[heapq.heappop(in_flight)[1]] -= 1
        found = [[cache.prefix(blocks) for cache in pair] for pair in caches]
        most = _LOAD_BOUND * sum(loads) / hosts + _SPARE_IN_FLIGHT
        *_, host = max(
            (own + weight * max(below - own, 0), -loads[host], host)
            for host, (own, below) in enumerate(found)
            if loads[host] < most
        )
        hits += max(found[host])
        for cache in caches[host]:
            cache.add(blocks)
        loads[host] += 1
        heapq.heappush(in_flight, (now + _TOKEN_MS * request["output_length"], host))
    return hits / sum(len(request["hash_ids"]) for request in requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, help="in Mooncake's format, or gzipped")
    parser.add_argument("--hosts", type=int, default=4)
    options = parser.parse_args()
    rows = []
    for path in options.traces:
        requests = read_requests(path)
        unique = len({block for request in requests for block in request["hash_ids"]})
        for gpu, dram in (0.5, 2), (0.5, 5), (1, 10):
            sizes = options.hosts, int(unique * gpu / 100), int(unique * dram / 100)
            alone, both = (hit_ratio(requests, *sizes, weight) for weight in (0, _DRAM_WEIGHT))
            name = path.name.partition(".")[0]
            rows.append([name, f"{gpu}%", f"{dram}%", f"{alone:.3f}", f"{both:.3f}"])
    print_table(["Trace", "GPU", "DRAM", "GPU events alone", "With ucmd's"], rows)


if __name__ == "__main__":
    main()
