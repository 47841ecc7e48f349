"""`generate`, with the prompt's prefix loaded from the daemon and the new blocks stored there."""

import operator
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from ucmd.engine_shims.transformers import tensors
from ucmd.engine_shims.transformers.architecture import check_architecture, stable_length
from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.identity import Identifier, Identity
from ucmd.engine_shims.transformers.request import plain_prompt
from ucmd.engine_shims.transformers.room import Room
from ucmd.ipc.client import Client
from ucmd.ipc.faults import log
from ucmd.ipc.keys import block_hashes
from ucmd.ipc.text import printable

_MAX_SPARE_BYTES = 1 << 30


class Reuse(NamedTuple):
    """What the cache did for one call of `generate`."""

    loaded_tokens: int = 0  # Prompt tokens that were not computed.
    stored_tokens: int = 0  # Tokens after those that the cache now has too.
    bypassed: str | None = None  # Why the call ran without the cache, if it did.


class CachedModel:
    """A transformers model whose `generate` shares prefixes with other processes on the host.

    It hashes the weights when it is made, and leaves the model itself unchanged. With no `client`
    it makes one of its own. Processes share blocks only if their `block_tokens` are equal.
    """

    def __init__(self, model: Any, client: Client | None = None, *, block_tokens: int = 16) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
            raise TypeError(
                f"model must be a transformers model that can generate, not {type(model).__name__}"
            )
        if not isinstance(client, Client | None):
            raise TypeError(f"client must be a ucmd.Client, not {type(client).__name__}")
        if operator.index(block_tokens) < 1:
            raise ValueError(f"block_tokens must be at least 1, not {block_tokens}")
        self.model: Any = model
        self._client = client or Client()
        self._owns_client = client is None
        self._block_tokens = int(block_tokens)
        self._identifier = Identifier(model, self._client, self._block_tokens)
        self._room = Room()
        self._thread = threading.local()
        self._reasons_logged: set[str] = set()
        try:
            check_architecture(model)
            self._prepare()
        except Bypass as bypass:
            self._log_once(bypass)

    @property
    def last_reuse(self) -> Reuse:
        """What the cache did for the calling thread's latest `generate`."""
        return getattr(self._thread, "reuse", Reuse())

    def generate(
        self,
        inputs: Any = None,
        generation_config: Any = None,
        *,
        task: str | None = None,
        salt: str | bytes | None = None,
        **arguments: Any,
    ) -> Any:
        """Takes and returns what `model.generate` does. The new blocks are stored when it returns.

        `task` labels the traffic for eviction. Requests with different salts share nothing.
        """
        if inputs is not None:
            arguments["inputs"] = inputs
        if generation_config is not None:
            arguments["generation_config"] = generation_config
        self._thread.reuse = Reuse()
        try:
            check_architecture(self.model)
            prompt = plain_prompt(self.model, arguments)[0]
            if len(prompt) >= (limit := stable_length(self.model.config)):
                raise Bypass(f"the model's RoPE depends on the length, from {limit} tokens")
            keys = block_hashes(prompt, self._block_tokens, salt)
            identity = self._identifier.identify()
        except Bypass as bypass:
            self._log_once(bypass)
            self._thread.reuse = Reuse(bypassed=str(bypass))
        else:
            return self._generate_cached(identity, keys, len(prompt), task, salt, arguments)
        return self.model.generate(**arguments)

    def close(self) -> None:
        """Frees the spare memory, and closes the client unless it was the caller's."""
        if self._owns_client:
            self._client.close()
        self._room = Room()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self) -> None:
        """Does now what the first request would wait for: hashing, and faulting in memory."""
        samples = self._identifier.identify().samples
        if samples[0].is_cpu:
            context = getattr(self.model.config, "max_position_embeddings", _MAX_SPARE_BYTES)
            whole_context = context * tensors.bytes_per_token(samples)
            weights = sum(parameter.nbytes for parameter in self.model.parameters())
            self._room.reserve(min(whole_context, weights // 2, _MAX_SPARE_BYTES))

    def _generate_cached(
        self,
        identity: Identity,
        keys: Sequence[bytes],
        prompt_tokens: int,
        task: str | None,
        salt: str | bytes | None,
        arguments: dict[str, Any],
    ) -> Any:
        identity.kv.store([], [], task=task)  # Refuses a bad label before the work, not after.
        cache, loaded_blocks = self._load(identity, keys, prompt_tokens)
        loaded_tokens = cache.get_seq_length()
        output = self.model.generate(**{**arguments, tensors.CACHE_ARGUMENT: cache})
        sequence = (output if isinstance(output, torch.Tensor) else output.sequences)[0]
        stored_blocks = 0
        # The last token was chosen, but never fed to the model.
        new_keys = block_hashes(sequence[:-1], self._block_tokens, salt)[loaded_blocks:]
        if (
            new_keys
            and cache.get_seq_length() == len(sequence) - 1
            and len(sequence) <= stable_length(self.model.config)
            and identity.still_describes(self.model)
        ):
            computed = [tensor.contiguous() for tensor in tensors.cache_tensors(cache)]
            blocks = tensors.as_blocks(computed, self._block_tokens)
            ids = range(loaded_blocks, loaded_blocks + len(new_keys))
            kv = self._client.open(identity.kv.namespace, blocks)
            stored_blocks = kv.store(new_keys, ids, task=task, decoded=ids.stop - len(keys)).wait()
        self._thread.reuse = Reuse(loaded_tokens, stored_blocks * self._block_tokens)
        return output

    def _load(
        self, identity: Identity, keys: Sequence[bytes], prompt_tokens: int
    ) -> tuple[Any, int]:
        """A cache with the longest prefix that the daemon has, and its length in blocks."""
        room: list[torch.Tensor] = []
        blocks = identity.kv.lookup(keys)
        if blocks:
            room = self._room.allocate(identity.samples, prompt_tokens)
            kv = self._client.open(
                identity.kv.namespace, tensors.as_blocks(room, self._block_tokens)
            )
            blocks = kv.load(keys[:blocks], range(blocks)).wait()
        # The first new token needs the logits of the prompt's last, which only computing gives.
        tokens = min(blocks * self._block_tokens, prompt_tokens - 1) if blocks else 0
        return tensors.cache_of(self.model.config, room, tokens), blocks

    def _log_once(self, bypass: Bypass) -> None:
        if str(bypass) not in self._reasons_logged:
            self._reasons_logged.add(str(bypass))
            log.warning("generating without ucmd: %s", printable(str(bypass)))
