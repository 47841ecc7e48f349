"""Recovers eviction hints that SGLang's stores lack, from the lookups that came before them."""

import itertools
from collections.abc import Sequence

_GENERATION_KEYS = 1 << 17


class RecentPrompts:
    """Remembers one to two generations of hashes. Forgetting one costs only its hints."""

    def __init__(self) -> None:
        self._young: dict[str, str | None] = {}  # Each hash's parent.
        self._old: dict[str, str | None] = {}

    def add(self, hashes: Sequence[str]) -> None:
        if len(self._young) >= _GENERATION_KEYS:
            self._young, self._old = {}, self._young
        self._young.setdefault(hashes[0], self.parent(hashes[0]))
        self._young.update(zip(hashes[1:], hashes, strict=False))

    def parent(self, page: str) -> str | None:
        return self._young.get(page) or self._old.get(page)

    def decoded(self, hashes: Sequence[str]) -> int:
        """How many of the last pages were in no prompt, and so hold generated tokens."""
        unseen = itertools.takewhile(
            lambda page: page not in self._young and page not in self._old, reversed(hashes)
        )
        return sum(1 for _ in unseen)
