"""Whose each page is, which SGLang tells neither a linker nor a storage backend.

Its tree hashes pages in native code. So from the first request with a salt or an option of ours
on, the plug-in shows us every request, and we hash its tokens again.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str

from ucmd.engine_shims.common.options import RequestOptions
from ucmd.engine_shims.sglang import plugin
from ucmd.engine_shims.sglang.settings import setting

_GENERATION_PAGES = 1 << 18
LONGEST_REQUEST_SECONDS = 6 * 3600  # One that is dropped from the queue may never finish.
_TIDY_EVERY = 256  # Requests, in case nothing is being stored.


class Pin(NamedTuple):
    hashes: list[str]
    seconds: float
    salt: str | None


class _Owner(NamedTuple):
    salt: str | None
    options: RequestOptions


@dataclass
class _Followed:
    req: Any
    owner: _Owner
    since: float = field(default_factory=time.monotonic)
    basis: object = None  # SGLang pads a prompt for its images after it has made the request.
    hashes: dict[bool, list[str]] = field(default_factory=dict)  # By whether they are of pairs.


class Owners:
    """Any thread may use it. It remembers one to two generations of pages."""

    def __init__(self, page_tokens: int) -> None:
        self._page_tokens = page_tokens
        self._pairings = (False, True) if setting("speculative_algorithm") else (False,)
        self._lock = threading.Lock()
        self._followed: list[_Followed] = []
        self._young: dict[str, _Owner] = {}
        self._old: dict[str, _Owner] = {}
        self._pins: list[Pin] = []
        self._arrivals = 0
        self._wants_to_pin = self._has_forgotten = False
        plugin.owners.add(self)

    def follow(self, req: Any) -> None:
        custom = getattr(req.sampling_params, "custom_params", None)
        owner = _Owner(req.cache_salt, RequestOptions.read(custom))
        if self._arrivals or owner != (None, RequestOptions()):
            with self._lock:
                self._arrivals += 1
                if self._arrivals % _TIDY_EVERY == 0:
                    self._catch_up()
                self._followed.append(_Followed(req, owner))
                self._wants_to_pin |= owner.options.pin_seconds > 0

    def storable(self, hashes: Sequence[str]) -> tuple[int, str | None]:
        """How many of the leading pages may be stored together, and under which salt.

        A page whose owner has been forgotten may not, since no purge of its salt would find it.
        """
        if not (self._arrivals and hashes):
            return len(hashes), None
        with self._lock:
            self._catch_up()
            unknown = _Owner(None, RequestOptions(store=not self._has_forgotten))
            owners = [self._young.get(page) or self._old.get(page, unknown) for page in hashes]
        fitting = [each.options.store and each.salt == owners[0].salt for each in owners]
        return [*fitting, False].index(False), owners[0].salt

    def take_pins(self) -> list[Pin]:
        if not self._wants_to_pin:
            return []
        with self._lock:
            self._catch_up()
            pins, self._pins, self._wants_to_pin = self._pins, [], False
        return pins

    def _catch_up(self) -> None:
        oldest, going_on = time.monotonic() - LONGEST_REQUEST_SECONDS, []
        for each in self._followed:
            if not each.req.finished() and each.since > oldest:  # First, so no token is missed.
                going_on.append(each)
            self._hash_new_pages(each)
        self._followed = going_on

    def _hash_new_pages(self, followed: _Followed) -> None:
        req, size, owner = followed.req, self._page_tokens, followed.owner
        basis = id(req.origin_input_ids), req.cache_salt, req.extra_key
        count = len(req.origin_input_ids) + len(req.output_ids)
        is_new = basis != followed.basis
        if is_new:
            followed.basis, followed.hashes = basis, {pairs: [] for pairs in self._pairings}
        elif all((count - pairs) // size == len(h) for pairs, h in followed.hashes.items()):
            return
        tokens = req.origin_input_ids + req.output_ids
        for pairs, hashes in followed.hashes.items():
            key = radix_key(req, tokens, pairs).page_aligned(size)[len(hashes) * size :]
            parent = hashes[-1] if hashes else None
            new = get_storage_hash_str(key, parent, page_size=size) if len(key) else []
            hashes += new
            self._remember(new, owner)
        if is_new and owner.options.pin_seconds:
            pairs = "EAGLE" in str(setting("speculative_algorithm"))
            prompt = followed.hashes[pairs][: (len(req.origin_input_ids) - pairs) // size]
            self._pins.append(Pin(prompt, owner.options.pin_seconds, owner.salt))

    def _remember(self, hashes: Sequence[str], owner: _Owner) -> None:
        if len(self._young) >= _GENERATION_PAGES:
            self._has_forgotten |= bool(self._old)
            self._young, self._old = {}, self._young
        for page in hashes:  # A page that some request lets be stored may be.
            known = self._young.get(page) or self._old.get(page)
            self._young[page] = known if known and known.options.store else owner


def radix_key(req: Any, tokens: Any, pairs: bool) -> Any:
    if hasattr(RadixKey, "from_req"):
        return RadixKey.from_req(req, tokens, is_bigram=pairs)
    return RadixKey(tokens, req.extra_key, is_bigram=pairs, cache_salt=req.cache_salt)  # 0.5
