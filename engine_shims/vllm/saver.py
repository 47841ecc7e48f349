"""Chooses which of a request's blocks to save, as vLLM computes them.

Groups of full attention save every block that the cache lacks and will take. A window or a
recurrent state is saved only where a hit can end: at the prompt's end and at checkpoints before it,
where the prompt parts from those in the cache, and for a window at the end of the reply.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from ucmd import Request
from ucmd.engine_shims.vllm.checkpoints import StateStops, checkpoints
from ucmd.engine_shims.vllm.groups import Group, Kind, block_ids
from ucmd.engine_shims.vllm.guard import ReuseGuard
from ucmd.engine_shims.vllm.keys import Keys
from ucmd.engine_shims.vllm.messages import Save
from ucmd.engine_shims.vllm.releases import hash_lookahead_tokens
from ucmd.engine_shims.vllm.settings import read_options

# A save costs the engine more than a block does, so a busy one saves its replies in larger parts.
_BUSY_REQUESTS = 9
_REPLY_PART_TOKENS = 128

States = Sequence[tuple[int, int, int]]  # A vLLM group, a block's id, and the tokens before it.


class Pool:
    """What the savers of one engine have in common."""

    def __init__(
        self, config: Any, block_tokens: int, groups: list[Group], manager: Any, guard: ReuseGuard
    ) -> None:
        self.block_tokens = block_tokens
        self.groups = groups
        self.manager = manager
        self.guard = guard
        self.lookahead = hash_lookahead_tokens(config)
        self.has_full = any(group.window is None for group in groups)
        self.widest = max(group.window or 0 for group in groups)
        self.sliding = [group for group in groups if group.kind in (Kind.SLIDING, Kind.DRAFT)]
        self.slack = min((group.slack for group in self.sliding), default=0)
        kinds = {group.kind for group in groups}
        # A window's blocks would be gone by the end of a part.
        is_urgent = self.sliding or Kind.CHUNKED in kinds
        self.reply_part = 1 if is_urgent else max(_REPLY_PART_TOKENS // block_tokens, 1)
        self.stops_for_states = (
            Kind.RECURRENT in kinds and read_options(config).recurrent_checkpoints
        )
        # Such a reply's KV is not what the same tokens would have in a prompt.
        self.prompts_only = Kind.REFERENCE in kinds
        self._floored = [
            (number, group)
            for number, group in enumerate(groups)
            if group.kind in (Kind.DRAFT, Kind.CHUNKED)
        ]

    def reusable_blocks(self, tokens: int) -> int:
        """One token is left to compute, and a hash may cover some beyond its block."""
        return max(tokens - max(self.lookahead, 1), 0) // self.block_tokens

    def loadable_blocks(self, request: Any) -> int:
        tokens = request.num_prompt_tokens if self.prompts_only else request.num_tokens
        return self.reusable_blocks(tokens)

    def floors(self, request: Any, end: int | None) -> dict[int, int]:
        """The first position that each group reads after a hit that ends there, or anywhere."""
        floors, size = {}, self.block_tokens
        for number, group in self._floored:
            if group.kind is Kind.DRAFT:
                floors[number] = group.first_position(request.num_tokens - group.reach, size)
            elif end is not None:
                chunk_start = end * size - end * size % (group.reach + 1)
                floors[number] = group.first_position(chunk_start, size)
        return floors


class Saver:
    """Lasts from a lookup until the request ends or is preempted. Positions count ucmd's blocks."""

    NEVER = 1 << 62

    def __init__(
        self,
        pool: Pool,
        request: Any,
        keys: Keys,
        matched: Request,
        present: int,
        task: str,
        essential: bool,
    ) -> None:
        self.request = request
        self.due_tokens = 0  # There is nothing to do until it has computed this many.
        self.waits_for: int | None = None  # Nor until the workers have reported on this step.
        self._pool = pool
        self._keys = keys
        self._task = task
        self._essential = essential
        self._prompt_blocks: int = request.num_prompt_tokens // pool.block_tokens
        # A reply that runs to its limit is saved as it goes, and needs no step after its last.
        longest = request.num_prompt_tokens + request.max_tokens - 1
        self._most_blocks: int = longest // pool.block_tokens
        # A decoder needs the head too, which could be evicted between the lookup and the save.
        self._present = present if pool.has_full and not essential else 0
        self._admitted = None if essential else matched.admitted
        if pool.prompts_only and (self._admitted is None or self._admitted > self._prompt_blocks):
            self._admitted = self._prompt_blocks
        self._loaded = range(0)
        self._saved: int | None = None  # None until it runs.
        self._kept_for = 0  # The end of the window whose first blocks the guard keeps.
        self._ends: list[int] = []
        self._stops: StateStops | None = None
        if pool.widest:
            self._choose_ends(matched.present if pool.has_full else 0)

    def starts_from(self, computed_tokens: int) -> None:
        if self._stops:
            self._stops.advance(computed_tokens)

    def loads(self, start: int, end: int) -> None:
        self._loaded = range(start, end)
        self.starts_from(end * self._pool.block_tokens)

    def began_with_own_cache(self) -> bool:
        """Whether vLLM's own cache served any of it. Ask in its first step: later it is False."""
        loaded_tokens = len(self._loaded) * self._pool.block_tokens
        return self._saved is None and self.request.num_computed_tokens > loaded_tokens

    def plan(self, step: int, requests: int, computed_tokens: int, states: States) -> Save | None:
        """What is complete after a step with that many requests. Drafts have no keys yet."""
        start = self._first_position() if self._saved is None else self._saved
        end = self._saved = max(start, self._complete_blocks(computed_tokens))
        if self._stops and not self._stops.advance(computed_tokens):
            self._stops = None
        save = self._save(step, start, end, states) if end > start else None
        self.due_tokens = self._next_end(end, requests) * self._pool.block_tokens
        if self._pool.sliding:
            self._keep_window(end, computed_tokens)
        if self._stops:
            self.due_tokens = 0
        return save

    def begin(self) -> None:
        """Lets `finish` save a request that has had no `plan`."""
        if self._saved is None:
            self._saved = self._first_position()

    def finish(self, step: int) -> Save | None:
        """The window at the end of the reply, and the blocks that `plan` has yet to save."""
        request, start = self.request, self._saved
        if start is None:
            return None
        end = self._complete_blocks(request.num_computed_tokens - request.num_in_flight_tokens)
        if self._pool.sliding and self._lacks_window(end):
            self._ends = [end]
            start = min(start, max(end - self._pool.widest, self._prompt_blocks))
        return self._save(step, start, end, (), last=True) if end > start else None

    def _choose_ends(self, shared_blocks: int) -> None:
        pool, request = self._pool, self.request
        last = pool.reusable_blocks(request.num_prompt_tokens)
        within = {*checkpoints(last), shared_blocks, self._admitted or 0}
        if pool.stops_for_states:
            tokens = (end * pool.block_tokens for end in within if end < last)
            self._stops = StateStops(request, tokens)
        self._ends = sorted({*within, last, self._prompt_blocks, self._most_blocks})

    def _first_position(self) -> int:
        hit: int = self.request.num_computed_tokens // self._pool.block_tokens
        if not self._pool.widest:
            return self._present
        if self._loaded and self._loaded.start == 0 and not self._essential:
            return min(hit, self._loaded.stop)
        self._ends = sorted({*self._ends, hit})  # The cache may lack the window that vLLM has.
        start = max(hit - self._pool.widest, 0)
        return min(start, self._present) if self._pool.has_full else start

    def _next_end(self, end: int, requests: int) -> int:
        if self._admitted is not None and end >= self._admitted:
            return self.NEVER
        if requests < _BUSY_REQUESTS or not self._prompt_blocks <= end < self._most_blocks:
            return end + 1
        part = self._pool.reply_part
        return min(end - end % part + part, self._most_blocks)

    def _complete_blocks(self, tokens: int) -> int:
        complete = min(tokens // self._pool.block_tokens, len(self._keys))
        return complete if self._admitted is None else min(complete, self._admitted)

    def _lacks_window(self, end: int) -> bool:
        return end > self._prompt_blocks and end not in self._ends

    def _keep_window(self, end: int, computed_tokens: int) -> None:
        """The reply may end in any step, but vLLM frees a block as soon as the window leaves it."""
        pool, request_id = self._pool, self.request.request_id
        if self._kept_for == end:
            return
        pool.guard.drop_kept(request_id)
        if not self._lacks_window(end):
            return
        freed_at = end * pool.block_tokens + pool.slack
        if computed_tokens < freed_at:
            self.due_tokens = freed_at
            return
        tables, null = self._tables(), pool.manager.block_pool.null_block
        firsts = [(group, end - (group.window or 0)) for group in pool.sliding]
        blocks = [group.blocks(tables, at, at + 1)[0] if at >= 0 else null for group, at in firsts]
        pool.guard.keep(request_id, blocks)
        self._kept_for = end

    def _tables(self) -> Any:
        return self._pool.manager.coordinator.get_blocks(self.request.request_id)

    def _save(
        self, step: int, start: int, end: int, states: States, last: bool = False
    ) -> Save | None:
        pool, request, tables = self._pool, self.request, self._tables()
        if pool.widest:
            blocks = [self._blocks_of(group, tables, states, start, end) for group in pool.groups]
            if last:
                self._add_kept(blocks, start, end)
            skipped = self._needless_head(blocks, start, end)
            start, blocks = start + skipped, [group[skipped:] for group in blocks]
            if start == end:
                return None
        else:
            blocks = [group.blocks(tables, start, end) for group in pool.groups]
        pool.guard.protect([b for group in blocks for b in group if not b.is_null], step)
        keys = self._keys.between(max(start - 1, 0), end)
        return Save(
            request.request_id,
            keys[1:] if start else keys,
            block_ids(blocks),
            keys[0] if start else None,
            self._task,
            max(0, end - max(start, self._prompt_blocks)),
            request.lora_request and request.lora_request.lora_path,
            request.cache_salt or None,
            self._essential,
        )

    def _blocks_of(
        self, group: Group, tables: Any, states: States, start: int, end: int
    ) -> list[Any]:
        if group.kind is Kind.RECURRENT:
            return self._states(group.source, states, start, end)
        blocks = group.blocks(tables, start, end)
        if group.window is None or group.kind is Kind.CHUNKED:  # vLLM frees a whole chunk at once.
            return blocks
        # Those that vLLM caches itself add its own ends, such as its retention interval's.
        null = self._pool.manager.block_pool.null_block
        blocks = [
            block if block.block_hash is not None or self._in_window(at, group.window) else null
            for at, block in enumerate(blocks, start)
        ]
        if group.kind is Kind.DRAFT:  # Below its floor, a load leaves blocks as they were.
            return [null if at in self._loaded else block for at, block in enumerate(blocks, start)]
        return blocks

    def _in_window(self, position: int, window: int) -> bool:
        following = bisect_right(self._ends, position)
        return following < len(self._ends) and self._ends[following] - window <= position

    def _states(self, source: int, states: States, start: int, end: int) -> list[Any]:
        """A recurrent group's table is overwritten as it goes, so vLLM names the states to save.

        Those past the prompt are left out: with speculation they are written after saves begin.
        """
        pool = self._pool.manager.block_pool
        blocks = [pool.null_block] * (end - start)
        for group, block_id, tokens in states:
            length, rest = divmod(tokens, self._pool.block_tokens)
            wanted = start < length <= end and not rest and tokens < self.request.num_prompt_tokens
            if group == source and wanted:
                blocks[length - 1 - start] = pool.blocks[block_id]
        return blocks

    def _add_kept(self, blocks: list[list[Any]], start: int, end: int) -> None:
        kept = self._pool.guard.kept(self.request.request_id)
        if kept and self._kept_for == end:
            for group, block in zip(self._pool.sliding, kept, strict=True):
                if (at := end - (group.window or 0) - start) >= 0:
                    blocks[self._pool.groups.index(group)][at] = block

    def _needless_head(self, blocks: list[list[Any]], start: int, end: int) -> int:
        """How many leading positions have nothing that the cache lacks."""
        count = min(max(self._present, start), end) - start if self._pool.has_full else end - start
        for group, ours in zip(self._pool.groups, blocks, strict=True):
            if group.window:
                count = next((n for n in range(count) if not ours[n].is_null), count)
        return count
