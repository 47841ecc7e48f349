"""One prompt of a call, without its padding: its lookup, its load, and its store."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ucmd.engine_shims.transformers.cache import RecordingCache
from ucmd.engine_shims.transformers.checkpoints import checkpoints
from ucmd.engine_shims.transformers.forward import advance
from ucmd.engine_shims.transformers.groups import Group, cache_of
from ucmd.engine_shims.transformers.identity import Identity
from ucmd.engine_shims.transformers.tensors import Tensors
from ucmd.engine_shims.transformers.workspace import Workspace
from ucmd.ipc.client.client import Client
from ucmd.ipc.client.keys import block_hashes
from ucmd.ipc.client.transfer import Transfer

Ids = list[int | None]


class LoadFailed(Exception):
    """A GPU has failed a copy of a layer-wise load."""


class Row:
    """Call `match`, `prefill`, and after generating, `end` and `store`."""

    def __init__(
        self,
        client: Client,
        identity: Identity,
        ids: torch.Tensor,
        salt: str | bytes | None,
        task: str | None,
    ) -> None:
        self._client = client
        self._kv = identity.kv
        self._groups = identity.probe.groups
        self._block = identity.kv.namespace.block_tokens
        self._ids = ids
        self._salt = salt
        self._keys = block_hashes(ids, self._block, salt)
        self._task = task
        self._request = self._kv.request(self._keys, task)
        # The first new token needs the logits of the prompt's last, which only computing gives.
        self._last_block = (len(ids) - 1) // self._block
        self._states = next((group for group in self._groups if group.recurrent), None)
        self._checkpoints: dict[int, Tensors] = {}
        self._hold: int | None = None
        self._cached_blocks = 0
        self._loading: Transfer | None = None
        self.windowed = any(group.window for group in self._groups)
        self.loaded_tokens = 0

    @property
    def hit_tokens(self) -> int:
        return min(self._cached_blocks * self._block, len(self._ids) - 1)

    @property
    def alone_until(self) -> int:
        """A recurrent state can be kept only between passes, so no batch's pass may span one."""
        return self._last_block * self._block if self._states else 0

    def match(self) -> None:
        limit = self._last_block if self.windowed else None
        self._kv.fetch(self._keys[:limit])
        match = self._request.match(limit=limit)
        self._cached_blocks, self._hold = match.longest, match.hold

    def release(self) -> None:
        self._kv.release(self._hold)

    def prefill(self, model: Any, tokens: int, workspace: Workspace) -> RecordingCache:
        """A cache of the first `tokens` tokens. Those that cannot be loaded are computed."""
        cache = self._load(model.config, tokens, workspace)
        done = self.loaded_tokens
        for blocks in checkpoints(
            done // self._block, self.alone_until // self._block, self._block
        ):
            advance(model, cache, self._ids[: blocks * self._block], done)
            done = blocks * self._block
            self._keep_state(cache, 0, blocks)
        if done < tokens:
            advance(model, cache, self._ids[:tokens], done)
        return cache

    def end_load(self) -> None:
        """Until then the client keeps the tensors alive."""
        if self._loading:
            self._loading.wait()
        self._loading = None

    def keep_latest_state(self, cache: Any, row: int, blocks: int) -> None:
        """Replaces the checkpoint of the reply, which the next turn of a chat starts from."""
        if blocks - 1 > len(self._keys):
            self._checkpoints.pop(blocks - 1, None)
        self._keep_state(cache, row, blocks)

    def end(self, reply_tokens: int) -> None:
        self._request.end(reply_tokens)

    def blocks_to_store(self, tokens: int) -> range:
        """Those of the first `tokens` tokens that the cache lacks, and will take."""
        end, admitted = tokens // self._block, self._request.admitted
        if admitted is not None:
            end = min(end, admitted)
        if self._states:
            end = max((blocks for blocks in self._checkpoints if blocks <= end), default=0)
        return range(self._cached_blocks, end)

    def store(self, sequence: torch.Tensor, computed: Mapping[int, Tensors]) -> int:
        """Stores the new blocks of `sequence`, and returns how many tokens they hold.

        `computed` has each attention group's tensors: all tokens, or in a window, the new ones.
        """
        if not (wanted := self.blocks_to_store(len(sequence))):
            return 0
        start, end = wanted.start, wanted.stop
        tensors: list[Tensors] = []
        ids: list[Ids] = []
        for number, group in enumerate(self._groups):
            if group.recurrent:
                rows = {blocks: row for row, blocks in enumerate(self._checkpoints)}
                states = zip(*self._checkpoints.values(), strict=True)
                tensors.append([torch.cat(state).contiguous() for state in states])
                ids.append([rows.get(blocks + 1) for blocks in range(start, end)])
            else:
                tensors.append(group.as_blocks(computed[number], self._block))
                first = 0 if group.window else start
                ids.append([*range(first, first + end - start)])
        keys = block_hashes(sequence, self._block, self._salt)[start:end]
        decoded = max(end - len(self._keys), 0)
        kv = self._client.open(self._kv.namespace, tensors)
        return kv.store(keys, ids, task=self._task, decoded=decoded).wait() * self._block

    def _load(self, config: Any, tokens: int, workspace: Workspace) -> RecordingCache:
        wanted = blocks = min(self._cached_blocks, -(-tokens // self._block))
        if blocks:
            places = [self._place(group, blocks, workspace) for group in self._groups]
            views = [
                group.as_blocks(tensors, self._block)
                for group, (tensors, _) in zip(self._groups, places, strict=True)
            ]
            # Windows and states are copied into the cache at once, so they come first.
            layers = [
                [0 if group.window else slot.layer + 1 for slot in group.slots]
                for group in self._groups
            ]
            kv = self._client.open(self._kv.namespace, views, layers=layers)
            self._loading = kv.load(
                self._keys[:blocks], [ids for _, ids in places], layer_wise=True
            )
            blocks = self._loading.wait_layer(0)
        if self.windowed:  # A window is of use only at the length that it was loaded for.
            self._cached_blocks = blocks = blocks if blocks == wanted else 0
        elif blocks < wanted:
            self._cached_blocks = blocks
        self.loaded_tokens = min(blocks * self._block, tokens)
        if not self.loaded_tokens:
            return RecordingCache(config)
        wait = partial(_wait_for_layer, self._loading, blocks)
        return cache_of(
            config, self._groups, [each for each, _ in places], self.loaded_tokens, wait
        )

    def _place(self, group: Group, blocks: int, workspace: Workspace) -> tuple[Tensors, Ids]:
        """Where a group's blocks are loaded. A windowed one has room for its window alone."""
        if group.window is None:
            return workspace.allocate(group.samples, len(self._ids)), [*range(blocks)]
        kept = min(group.window, blocks)
        return group.zeros(kept * self._block), [*[None] * (blocks - kept), *range(kept)]

    def _keep_state(self, cache: Any, row: int, blocks: int) -> None:
        assert self._states
        self._checkpoints[blocks] = [state[[row]] for state in self._states.read(cache)]


def _wait_for_layer(load: Transfer | None, blocks: int, layer: int) -> None:
    if load and load.wait_layer(layer + 1) < blocks:
        raise LoadFailed
