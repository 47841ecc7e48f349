"""Generated traces in Mooncake's format, and replays of any trace through a daemon."""

import itertools
import json
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ucmd import Client, KVCache
from ucmd.ipc.wire import control

Request = dict[str, Any]

BLOCK_BYTES = 16 << 10  # One page of a daemon's default size.


class Traffic:
    """Makes the requests of ten minutes. Those of different calls share no block."""

    _MILLISECONDS = 600_000

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._ids = itertools.count()

    def _new(self, blocks: int) -> list[int]:
        return list(itertools.islice(self._ids, blocks))

    def _start(self) -> float:
        return self._random.uniform(0, self._MILLISECONDS)

    def chats(self, count: int) -> list[Request]:
        """Most end after one turn. One that has gone on, or has short turns, tends to go on."""
        system, requests = self._new(1), []
        for _ in range(count):
            now, prompt = self._start(), system
            for turn in itertools.count():
                blocks = 1 + int(self._random.expovariate(1 / (3 if turn else 12)))
                prompt = prompt + self._new(blocks)
                # The last block is partial, so the next turn has another in its place.
                requests.append(_request(now, "chat", prompt + self._new(1)))
                now += self._random.lognormvariate(10.3, 0.7)
                chance = 0.75 if turn else 0.45 if blocks < 8 else 0.1
                if now > self._MILLISECONDS or self._random.random() > chance:
                    break
        return in_order(requests)

    def agents(self, count: int) -> list[Request]:
        """Long prompts that grow for many turns, each at a pace of its own."""
        tools, requests = self._new(8), []
        for _ in range(count):
            now, prompt = self._start(), tools + self._new(self._random.randint(10, 40))
            pace = self._random.uniform(7, 9.5)
            for _ in range(self._random.randint(5, 40)):
                prompt = prompt + self._new(self._random.randint(1, 3))
                requests.append(_request(now, "agent", prompt))
                now += self._random.lognormvariate(pace, 0.5)
        return in_order(each for each in requests if each["timestamp"] < self._MILLISECONDS)

    def questions(self, count: int) -> list[Request]:
        """Single turns. A few are about popular documents, and the rest are never seen again."""
        documents = [self._new(6) for _ in range(10)]
        requests = []
        for _ in range(count):
            head = self._random.choice(documents) if self._random.random() < 0.2 else self._new(6)
            requests.append(_request(self._start(), "rag", head + self._new(12)))
        return in_order(requests)

    def mixed(self, scale: int) -> list[Request]:
        """About 90 requests for each unit of `scale`."""
        return in_order(self.chats(20 * scale) + self.agents(scale) + self.questions(30 * scale))

    def rounds(self, conversations: int, rounds: int) -> list[Request]:
        """Conversations take turns and grow, which is the cycle on which LRU gets no hit."""
        prompts = [self._new(10 * rounds) for _ in range(conversations)]
        turns = [prompt[: 10 * (turn + 1)] for turn in range(rounds) for prompt in prompts]
        return [_request(1000 * number, "chat", turn) for number, turn in enumerate(turns)]


def _request(milliseconds: float, task: str, hash_ids: list[int]) -> Request:
    return {"timestamp": int(milliseconds), "task": task, "hash_ids": hash_ids}


def in_order(requests: Iterable[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request["timestamp"])


def unlabelled(requests: Iterable[Request]) -> list[Request]:
    return [{**request, "task": None} for request in requests]


def one_after_another(traces: Iterable[Sequence[Request]]) -> Iterator[Request]:
    """Each trace begins as the last one ends, and shares no block with it."""
    ids, start = itertools.count(), 0
    for trace in traces:
        renamed: dict[int, int] = {}
        for request in trace:
            renamed.update((old, next(ids)) for old in request["hash_ids"] if old not in renamed)
            hash_ids = [renamed[old] for old in request["hash_ids"]]
            yield {**request, "timestamp": start + request["timestamp"], "hash_ids": hash_ids}
        start += trace[-1]["timestamp"]


def unique_blocks(requests: Iterable[Request]) -> int:
    return len({block for request in requests for block in request["hash_ids"]})


def write_trace(path: Path, requests: Iterable[Request]) -> Path:
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


def keys_of(request: Request) -> list[bytes]:
    return [block.to_bytes(16, "little", signed=True) for block in request["hash_ids"]]


def _register(client: Client) -> KVCache:
    # A block takes a whole page however small it is, and small ones are quick to copy.
    return client.register("replay", [np.zeros((1, 64), np.uint8)], block_tokens=512)


def _load(kv: KVCache, keys: list[bytes], hit: int) -> int:
    if hit and (loaded := kv.load(keys[:hit], [0] * hit).wait()) != hit:
        raise AssertionError(f"a lookup found {hit} blocks, but {loaded} were loaded")
    return hit


def replay_through(socket: Path, requests: Iterable[Request]) -> float:
    """Looks up, loads and stores one request at a time, and returns the hit ratio."""
    hits = requested = 0
    with Client(socket, required=True) as client:
        kv = _register(client)
        for request in requests:
            keys = keys_of(request)
            task, reply = request.get("task"), request.get("output_length")
            named = kv.request(keys, task) if reply else None  # Only it can tell of a reply.
            match = named and named.match()
            hits += _load(kv, keys, match.longest if match else kv.lookup(keys))
            if match:  # Unlike a lookup's hold, it does not end with the load.
                kv.release(match.hold)
            kv.store(keys, [0] * len(keys), task=task).wait()
            if named:
                named.end(request["output_length"])
            requested += len(keys)
    return hits / requested


def interleave(prefills: Iterable[Iterator[None]], at_once: int) -> None:
    """Runs a step of each prefill in turn, and starts the next when one has ended."""
    running: deque[Iterator[None]] = deque()
    waiting = iter(prefills)
    while True:
        if len(running) < at_once:
            running.extendleft(itertools.islice(waiting, 1))
        if not running:
            return
        if next(prefill := running.popleft(), "ended") is None:
            running.append(prefill)


class Outcome(NamedTuple):
    hit_ratio: float
    copied_blocks: int
    unreachable_blocks: int  # Resident at the end, but a hit for no prompt.


def replay_in_chunks(
    socket: Path, requests: Sequence[Request], at_once: int, chunk: int
) -> Outcome:
    """Several prefills run at once, and each stores what it missed, `chunk` blocks at a step."""
    hits = 0

    def prefill(request: Request) -> Iterator[None]:
        nonlocal hits
        keys = keys_of(request)
        hit = _load(kv, keys, kv.lookup(keys))
        hits += hit
        for at in range(hit, len(keys), chunk):
            yield
            part, parent = keys[at : at + chunk], keys[at - 1] if at else None
            kv.store(part, [0] * len(part), parent, request.get("task")).wait()

    with Client(socket, required=True, timeout=10) as client:
        kv = _register(client)
        interleave(map(prefill, requests), at_once)
        stats, reachable = control.ask(socket, "stats"), set()
        for request in requests:
            match = kv.match(keys_of(request))
            kv.release(match.hold)
            reachable.update(request["hash_ids"][: match.longest])
    requested = sum(len(request["hash_ids"]) for request in requests)
    unreachable = stats["dram"]["blocks"] - len(reachable)
    return Outcome(hits / requested, stats["traffic"]["stored_blocks"], unreachable)


def unbounded_hit_ratio(requests: Sequence[Request], at_once: int, chunk: int) -> float:
    """That of a cache that keeps everything. It misses blocks that are still being computed."""
    stored: set[int] = set()
    hits = 0

    def prefill(ids: list[int]) -> Iterator[None]:
        nonlocal hits
        hit = len(list(itertools.takewhile(stored.__contains__, ids)))
        hits += hit
        for at in range(hit, len(ids), chunk):
            yield
            stored.update(ids[at : at + chunk])

    interleave((prefill(request["hash_ids"]) for request in requests), at_once)
    return hits / sum(len(request["hash_ids"]) for request in requests)
