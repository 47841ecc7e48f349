"""One call of `generate`: brings its rows to one column, and stores what each row has after it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from ucmd.engine_shims.transformers.cache import CACHE_ARGUMENT, RecordingCache
from ucmd.engine_shims.transformers.groups import Group, cache_of
from ucmd.engine_shims.transformers.identity import Identity
from ucmd.engine_shims.transformers.request import Prompts
from ucmd.engine_shims.transformers.row import Row
from ucmd.engine_shims.transformers.tensors import Tensors
from ucmd.engine_shims.transformers.workspace import Workspace
from ucmd.ipc.client.client import Client

# A pass over one row reads all the weights, which costs about as much as this many more tokens.
_PASS_TOKENS = {"cpu": 16, "cuda": 256}

Record = dict[tuple[int, str], torch.Tensor]


class Batch:
    def __init__(
        self,
        client: Client,
        identity: Identity,
        prompts: Prompts,
        salt: str | bytes | None,
        task: str | None,
    ) -> None:
        self._prompts = prompts
        self._groups = identity.probe.groups
        self._block = identity.kv.namespace.block_tokens
        self.rows = [
            Row(client, identity, ids[padding:], salt, task)
            for ids, padding in zip(prompts.ids, prompts.padding, strict=True)
        ]

    def generate(self, generate: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        arguments = {**arguments, CACHE_ARGUMENT: self._cache}
        if any(group.recurrent for group in self._groups):
            theirs = arguments.get("logits_processor") or []
            arguments["logits_processor"] = LogitsProcessorList([*theirs, _AfterEachPass(self)])
        try:
            return generate(**arguments)
        finally:
            self.end_recording()

    def generate_copies(self, generate: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Gives each beam or sample a copy of its prompt's cache."""
        if self._column:
            rows = torch.arange(len(self.rows), device=self._prompts.ids.device)
            sources: Any = rows.repeat_interleave(self._prompts.copies)
            self._cache.reorder_cache(sources)
        return generate(**arguments, **{CACHE_ARGUMENT: self._cache})

    def end_recording(self) -> None:
        self._record = self._cache.end_recording()

    def keep_states(self, sequences: torch.Tensor) -> None:
        for number, (row, padding) in enumerate(zip(self.rows, self._prompts.padding, strict=True)):
            blocks, rest = divmod(sequences.shape[1] - padding, self._block)
            if not rest and self._prompts.reply_end(sequences[number]) == sequences.shape[1]:
                row.keep_latest_state(self._cache, number, blocks)

    def end(self, sequences: torch.Tensor) -> bool:
        """Tells the daemon of the replies. Returns whether any row has blocks to store."""
        columns, wanted = sequences.shape[1], False
        for row, sequence, padding in zip(self.rows, sequences, self._prompts.padding, strict=True):
            end = min(self._prompts.reply_end(sequence) + 1, columns)
            row.end(end - self._prompts.ids.shape[1])
            wanted |= bool(row.blocks_to_store(end - 1 - padding))
        return wanted

    def store(self, sequences: torch.Tensor) -> int:
        """Returns how many tokens were stored."""
        fed = sequences[:, :-1]  # The last token was chosen, but never given to the model.
        if self._cache.get_seq_length() != fed.shape[1]:
            return 0
        whole = {
            index: [tensor.contiguous() for tensor in group.read(self._cache)]
            for index, group in enumerate(self._groups)
            if group.window is None
        }
        stored = 0
        for number, (row, padding) in enumerate(zip(self.rows, self._prompts.padding, strict=True)):
            computed = {
                index: [tensor[number, None, :, padding:] for tensor in whole[index]]
                if index in whole
                else self._recorded(group, number)
                for index, group in enumerate(self._groups)
                if not group.recurrent
            }
            sequence = fed[number, padding : self._prompts.reply_end(fed[number])]
            stored += row.store(sequence, computed)
        return stored

    def prefill(self, model: Any, workspace: Workspace) -> None:
        """Makes the cache of all the columns before `self._column`."""
        try:
            for row in self.rows:
                row.match()
            self._column = self._prompts.ids.shape[1] - 1  # Or each copy would compute the rest.
            if self._prompts.copies == 1:
                self._column = self._cheapest_column(_PASS_TOKENS[model.device.type])
            lengths = [max(self._column - padding, 0) for padding in self._prompts.padding]
            caches = [
                row.prefill(model, length, workspace)
                for row, length in zip(self.rows, lengths, strict=True)
            ]
        finally:
            for row in self.rows:
                row.release()
        self._records_alone: list[Record] = [{} for _ in caches]
        if self._prompts.padding == [0] or not self._column:
            self._cache = caches[0]
        else:
            self._records_alone = [cache.end_recording() for cache in caches]
            contents = [self._stack(group, caches, lengths) for group in self._groups]
            self._cache = cache_of(model.config, self._groups, contents, self._column)

    def _cheapest_column(self, pass_tokens: int) -> int:
        """Where the rows go on together. Before it, each computes what it lacks on its own."""
        rows = list(zip(self.rows, self._prompts.padding, strict=True))
        starts = [padding + row.hit_tokens for row, padding in rows]
        hits = [padding + row.hit_tokens for row, padding in rows if row.hit_tokens]
        least = max(row.alone_until and padding + row.alone_until for row, padding in rows)
        # A window cannot be cut back, so the batch starts after every hit, or uses none.
        uncut = max(hits, default=0) if self.rows[0].windowed else 0

        def cost(column: int) -> int:
            alone = sum(column - start + pass_tokens for start in starts if start < column)
            return alone - len(rows) * column

        return min(sorted({least, *(hit for hit in hits if hit >= max(least, uncut))}), key=cost)

    def _stack(
        self, group: Group, caches: Sequence[RecordingCache], lengths: Sequence[int]
    ) -> Tensors:
        """The rows' tensors as one batch, with zeros for the padding."""
        end = min(self._column, group.window * self._block) if group.window else self._column
        batch = group.zeros(end if group.window else self._prompts.ids.shape[1], len(caches))
        for number, cache in enumerate(caches):
            if not lengths[number]:
                continue
            for target, source in zip(batch, group.read(cache), strict=True):
                if group.recurrent:
                    target[number] = source[0]
                else:
                    target[number, :, end - source.shape[2] : end] = source[0]
        return batch

    def _recorded(self, group: Group, number: int) -> Tensors:
        """The keys and values that a row computed in a sliding group, alone and in the batch."""
        padding = max(self._prompts.padding[number] - self._column, 0)
        alone, tensors = self._records_alone[number], []
        if not self._record:
            return [alone[slot[:2]] for slot in group.slots] if alone else []
        for slot in group.slots:
            tensor = self._record[slot[:2]][number, None, :, padding:]
            tensors.append(
                torch.cat([alone[slot[:2]], tensor], 2).contiguous() if alone else tensor
            )
        return tensors


class _AfterEachPass(LogitsProcessor):
    """`generate` has no other hook for the moment when the cache has seen just these tokens."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        self._batch.keep_states(input_ids)
        return scores
