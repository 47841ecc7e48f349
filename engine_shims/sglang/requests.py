"""Follows each of SGLang's requests for the daemon: its whole prompt, and then its reply."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from ucmd import KVCache, Match
from ucmd.engine_shims.sglang.prompts import RecentPrompts
from ucmd.engine_shims.sglang.settings import task_of
from ucmd.ipc.client.request import Request


@dataclass
class _Open:
    id: int
    kv: KVCache | None = None
    request: Request | None = None
    hashes: Sequence[str] = ()  # Of the whole prompt. Empty until this attempt is looked up.


class Requests:
    """SGLang shows a linker only the pages that its tree lacks. The plug-in shows the request."""

    def __init__(self, page_tokens: int, hashes_pairs: bool, task: str, secret: str) -> None:
        self._page_tokens = page_tokens
        self._hashes_pairs = hashes_pairs  # An EAGLE draft's KV depends on the next token.
        self._task = task
        # Every rank gets the same requests in the same order, so the daemon counts each once.
        self._ids = itertools.count(int(secret[:15], 16) * 2 + 1, 2)
        self._by_name: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._open: WeakKeyDictionary[Any, _Open] = WeakKeyDictionary()
        self.prompts = RecentPrompts()

    def arrive(self, req: Any) -> None:
        """A request that was retracted arrives again, with its reply so far in its prompt."""
        self._by_name[req.rid] = req
        if req not in self._open:
            self._open[req] = _Open(next(self._ids))
        self._open[req].hashes = ()

    def will_match(self, rid: str, first: str) -> Sequence[str]:
        """Returns the pages of the prompt that come before `first`."""
        if not ((req := self._by_name.get(rid)) and (hashes := self._prompt(req))):
            return ()
        self.prompts.add(hashes)  # Its stores need their parents even if the lookup is given up.
        return hashes[: hashes.index(first)] if first in hashes else ()

    def match(self, kv: KVCache, rid: str, hashes: Sequence[str]) -> Match:
        """Looks up these pages of a request. Lengths count from the first of them."""
        req = self._by_name.get(rid)
        if req and hashes[0] in (prompt := self._prompt(req)):
            start = prompt.index(hashes[0])  # SGLang may have matched its own tree again since.
            match = self._match(kv, req, start, start + len(hashes))
            return Match([n - start for n in match.lengths], match.longest - start, match.hold)
        self.prompts.add(hashes)
        return kv.match(as_keys(hashes))

    def announce(self, kv: KVCache, rid: str) -> None:
        """For after SGLang has matched a request, of which its own tree may have had all."""
        req = self._by_name.get(rid)
        if req is None or req.skip_radix_cache_insert:
            return
        if not self._open[req].hashes and (hashes := self._prompt(req)):
            start = min(req.prefix_len // self._page_tokens, len(hashes))
            self._match(kv, req, start, start)

    def finish(self, rid: str) -> None:
        """It comes before the store of the reply's pages."""
        req = self._by_name.pop(rid, None)
        entry = self._open.pop(req, None) if req else None
        if req is None or entry is None or entry.request is None:
            return
        entry.request.end(reply_tokens=len(req.output_ids))
        if entry.hashes:
            tokens = req.origin_input_ids + req.output_ids
            reply = self._hashes(req, tokens, len(entry.hashes), entry.hashes[-1])
            if reply:
                admitted = entry.request.admitted
                taken = admitted if admitted is None else int(admitted >= len(entry.hashes))
                self.prompts.add([entry.hashes[-1], *reply], taken)

    def _prompt(self, req: Any) -> Sequence[str]:
        entry = self._open[req]
        entry.hashes = entry.hashes or self._hashes(req, req.full_untruncated_fill_ids, 0, None)
        return entry.hashes

    def _hashes(self, req: Any, tokens: Any, start: int, parent: str | None) -> list[str]:
        size = self._page_tokens
        key = RadixKey.from_req(req, tokens, is_bigram=self._hashes_pairs).page_aligned(size)[
            start * size :
        ]
        return get_storage_hash_str(key, parent, page_size=size) if len(key) else []

    def _match(self, kv: KVCache, req: Any, start: int, limit: int) -> Match:
        entry = self._open[req]
        keys = as_keys(entry.hashes)
        if entry.request is None or entry.kv is not kv:
            task = task_of(req.session_id, self._task)
            entry.kv, entry.request = kv, kv.request(keys, task, id=entry.id)
        entry.request.keys = keys
        match = entry.request.match(start, limit)
        self.prompts.add(entry.hashes, entry.request.admitted)
        self.prompts.lost.update(entry.hashes[entry.request.present : start])
        return match


def as_keys(hashes: Sequence[str]) -> list[bytes]:
    return list(map(bytes.fromhex, hashes))
