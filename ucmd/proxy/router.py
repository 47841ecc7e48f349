"""Chooses the engine most likely to hold a prompt's prefix, among those within the load bound."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ucmd.proxy.prompt import CUTS, Prompt

_GENERATION_KEYS = 1 << 17
_WINDOW_PER_ENGINE = 256  # Shares are counted over this many requests for each engine.
_SPARE_IN_FLIGHT = 4  # Engines batch, so a difference this small is not worth a prefix.
_NEGLIGIBLE_SHARE = 0.1  # Of a prompt. A lead this small, such as a short system prompt, is a tie.


class SeenPrefixes:
    """What a host was sent lately. It forgets the older of two generations at once."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()

    def add(self, prompt: Prompt) -> None:
        if len(self._new) >= _GENERATION_KEYS:
            self._new, self._old = set(), self._new
        self._new.update(prompt.keys)

    def matched_bytes(self, prompt: Prompt) -> int:
        if not prompt.keys or self._lacks(prompt.keys[0]):
            return 0
        # A key is never there without those before it, so bisection finds the first one missing.
        return CUTS[bisect_left(prompt.keys, True, key=self._lacks)]

    def _lacks(self, key: int) -> bool:
        return key not in self._new and key not in self._old


@dataclass(eq=False, slots=True)
class Engine:
    url: str
    seen: SeenPrefixes  # Shared by the engines of a host, as their daemon is.
    up: bool = True
    draining: bool = False
    in_flight: int = 0
    requests: int = 0
    failures: int = 0
    recent: int = 0  # Its requests within the router's window.


class Router:
    def __init__(self, hosts: Sequence[Sequence[str]], load_bound: float) -> None:
        self.engines: list[Engine] = []
        self._load_bound = load_bound
        self._window: deque[Engine] = deque()
        self.set_hosts(hosts, ())

    def set_hosts(self, hosts: Sequence[Sequence[str]], earlier: Iterable[Engine]) -> None:
        """An earlier engine that is listed again keeps its counts, and its host its prefixes."""
        known = {engine.url: engine for engine in earlier}
        engines: dict[str, Engine] = {}
        taken: set[SeenPrefixes] = set()
        for urls in hosts:
            free = (
                known[url].seen for url in urls if url in known and known[url].seen not in taken
            )
            taken.add(seen := next(free, None) or SeenPrefixes())
            for url in urls:
                if url not in engines:
                    engines[url] = known.get(url) or Engine(url, seen)
                    engines[url].seen = seen
        self.engines = list(engines.values())
        self._window_size = _WINDOW_PER_ENGINE * len(self.engines)
        self.forget_shares()

    def begin(self, prompt: Prompt, candidates: Sequence[Engine]) -> Engine:
        """Assigns a request to one of the candidates, until `end`."""
        if len(self._window) == self._window_size:
            self._window.popleft().recent -= 1
        engine = candidates[0] if len(candidates) == 1 else self._choose(prompt, candidates)
        engine.seen.add(prompt)
        engine.in_flight += 1
        engine.requests += 1
        engine.recent += 1
        self._window.append(engine)
        return engine

    def end(self, engine: Engine) -> None:
        engine.in_flight -= 1

    def forget_shares(self) -> None:
        """For when an engine returns: the others took its share, and would now all be over."""
        self._window.clear()
        for engine in self.engines:
            engine.recent = 0

    def _choose(self, prompt: Prompt, candidates: Sequence[Engine]) -> Engine:
        share = self._load_bound / len(candidates)
        in_flight = sum([engine.in_flight for engine in candidates])
        most_in_flight = share * in_flight + _SPARE_IN_FLIGHT
        most_recent = math.floor(share * self._window_size)
        free = [engine for engine in candidates if engine.in_flight < most_in_flight]
        # If only engines that are stuck with work are under their share, it has to give way.
        free = [engine for engine in free if engine.recent < most_recent] or free
        matches = [engine.seen.matched_bytes(prompt) for engine in free]
        enough = max(matches) - _NEGLIGIBLE_SHARE * prompt.size
        best = [engine for engine, match in zip(free, matches, strict=True) if match >= enough]
        return min(best, key=lambda engine: (engine.in_flight, engine.recent))
