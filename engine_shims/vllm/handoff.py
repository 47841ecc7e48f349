"""The prefill/decode hand-off, in vLLM's `kv_transfer_params`.

The prefill engine answers only once the prompt is committed. Its answer carries a ticket, which
names the blocks and a hold on them. The decoder renews that hold until it has loaded them. On
another host the hold means nothing, and the decoder waits for the blocks to come through a store.
"""

import time
from hashlib import sha256
from typing import Any, NamedTuple

from ucmd import KVCache, Request
from ucmd.engine_shims.vllm.keys import Keys
from ucmd.engine_shims.vllm.settings import log

_RENEW_SECONDS = 0.25


class _Ticket(NamedTuple):
    family: str
    blocks: int
    last_key: str  # A request with several prompts gets the ticket of only the first.
    hold: int


class HandOffs:
    def __init__(self) -> None:
        self._prefills: dict[str, Any] = {}  # Requests that a decoder will go on with.
        self._tickets: dict[str, _Ticket] = {}
        self._holds: dict[str, int] = {}
        self._renew_at = 0.0
        self.has_had_prefills = False

    def __bool__(self) -> bool:
        return bool(self._prefills or self._holds)

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_decode"):
            self._prefills[request.request_id] = request
            self.has_had_prefills = True
        elif ticket := _read_ticket(params.get("ucmd")):
            self._tickets[request.request_id] = ticket
            self._holds[request.request_id] = ticket.hold
            self._renew_at = 0.0

    # In the prefill engine

    def is_prefill(self, request: Any) -> bool:
        return request.request_id in self._prefills

    def ending_prefills(self, scheduled_tokens: dict[str, int]) -> list[str]:
        return [
            name
            for name, request in self._prefills.items()
            if name in scheduled_tokens
            and request.num_computed_tokens + scheduled_tokens[name] >= request.num_prompt_tokens
        ]

    def offer(
        self, request: Any, kv: KVCache, lookup: Request, keys: Keys, limit: int
    ) -> dict[str, Any] | None:
        """The parameters for the decoder. They promise only what the daemon has."""
        if not self.is_prefill(request) or not request.num_output_tokens:
            return None
        match = lookup.match(limit=limit)
        if match.hold is None:
            return None
        last_key = _name_key(keys, match.longest)
        ticket = _Ticket(_name_family(kv), match.longest, last_key, match.hold)
        # As text, since some routers read every JSON number as a float.
        return {"do_remote_prefill": True, "ucmd": ":".join(map(str, ticket))}

    # In the decoder

    def promised_blocks(self, request: Any, kv: KVCache, keys: Keys) -> int:
        ticket = self._tickets.get(request.request_id)
        if ticket is None:
            return 0
        if ticket.family != _name_family(kv):
            log.warning_once(
                "ucmd cannot take over from a prefill engine whose model or settings differ from"
                " this engine's; `ucmctl doctor` names the difference on one host"
            )
            return 0
        is_ours = ticket.blocks <= len(keys) and ticket.last_key == _name_key(keys, ticket.blocks)
        return ticket.blocks if is_ours else 0

    def renew_holds(self, kv: KVCache) -> None:
        """Call it at every step: vLLM asks nothing about a request far back in its queue."""
        if self._holds and (now := time.monotonic()) >= self._renew_at:
            self._renew_at = now + _RENEW_SECONDS
            self._holds = {name: hold for name, hold in self._holds.items() if kv.renew(hold)}

    def release(self, request_id: str, kv: KVCache | None) -> None:
        """For when a request has loaded its blocks, or never will."""
        self._tickets.pop(request_id, None)
        if (hold := self._holds.pop(request_id, None)) and kv:
            kv.release(hold)

    def finish(self, request_id: str, kv: KVCache | None) -> None:
        self._prefills.pop(request_id, None)
        self.release(request_id, kv)


def _name_family(kv: KVCache) -> str:
    return kv.family.hex()[:16]


def _name_key(keys: Keys, length: int) -> str:
    return sha256(keys.between(length - 1, length)[0]).hexdigest()[:16]


def _read_ticket(text: object) -> _Ticket | None:
    """Any of the engine's users can send one, so a bad one raises nothing."""
    try:
        family, blocks, last_key, hold = str(text).split(":")
        ticket = _Ticket(family, int(blocks), last_key, int(hold))
    except ValueError:
        return None
    return ticket if ticket.blocks > 0 and 0 < ticket.hold < 1 << 63 else None
