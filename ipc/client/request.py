"""One request of an engine, as the cache follows it from its lookup to its end."""

import operator
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ucmd.ipc.client.kv_cache import Floors, KVCache, Match

_IDS = (1 << 64) - 1
_MAX_REPLY_TOKENS = (1 << 32) - 1


class Request:
    """Made by `KVCache.request`. However often it is looked up, it counts once.

    Its blocks are loaded and stored through the `KVCache`, by any process, in order from the head.
    """

    __slots__ = ("_cache", "_handoff", "_id", "_task", "admitted", "keys", "present")

    def __init__(
        self, cache: "KVCache", keys: Sequence[bytes], task: str, id: int | None, handoff: bool
    ) -> None:
        self._cache = cache
        # Engines seed `random`, all with the same number. To the daemon, 0 is no id.
        self._id = int(operator.index(secrets.randbits(64) if id is None else id)) % _IDS + 1
        self._task = task
        self._handoff = handoff
        # A request that starts again after a preemption may be given its longer prompt.
        self.keys = keys
        # After a match: how many leading blocks every group of full attention has.
        self.present = 0
        # After a match: how many leading blocks the cache will take, or None for the reply too.
        self.admitted: int | None = None

    def match(
        self, start: int = 0, limit: int | None = None, *, floors: "Floors | None" = None
    ) -> "Match":
        """As `KVCache.match`. Call it even if the engine has the whole prompt itself."""
        match, self.present, self.admitted = self._cache._match(
            self.keys, start, limit, self._id, self._task, floors, self._handoff
        )
        return match

    def end(self, reply_tokens: int = 0) -> None:
        """Tells eviction how long the reply was. It does not wait, and stores may still follow."""
        if operator.index(reply_tokens) < 0:
            raise ValueError(f"reply_tokens cannot be negative, but is {reply_tokens}")
        self._cache._end_request(self._id, min(int(reply_tokens), _MAX_REPLY_TOKENS))
