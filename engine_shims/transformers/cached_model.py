"""`generate`, with the prompt's prefix loaded from the daemon and the new blocks stored there."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from ucmd.engine_shims.transformers.architecture import check_architecture, stable_length
from ucmd.engine_shims.transformers.batch import Batch
from ucmd.engine_shims.transformers.beyond.generation import generate_with
from ucmd.engine_shims.transformers.beyond.technique import Technique
from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.identity import Identifier, Identity
from ucmd.engine_shims.transformers.request import Prompts, plain_prompts
from ucmd.engine_shims.transformers.row import LoadFailed
from ucmd.engine_shims.transformers.tensors import bytes_per_token
from ucmd.engine_shims.transformers.workspace import Workspace
from ucmd.ipc.client.client import Client
from ucmd.ipc.faults import log
from ucmd.ipc.text import printable

_MAX_SPARE_BYTES = 1 << 30


class Reuse(NamedTuple):
    """What the cache did for one call of `generate`, summed over the rows of a batch."""

    loaded_tokens: int = 0  # Prompt tokens that were not computed.
    stored_tokens: int = 0  # Tokens after those that the cache now has too.
    bypassed: str | None = None  # Why the call ran without the cache, if it did.


class CachedModel:
    """A transformers model whose `generate` shares prefixes with other processes on the host.

    It hashes the weights when it is made, and leaves the model itself unchanged. With no `client`
    it makes one of its own. Processes share blocks only if their `block_tokens` are equal.

    Everything else is the model's own: a plain call, and attributes such as `config` and `device`.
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
        self._first_generate: Any = self.model.generate
        self._client = client or Client(
            identity={"engine": "transformers", "model": getattr(model, "name_or_path", "")}
        )
        self._owns_client = client is None
        self._block_tokens = int(block_tokens)
        self._identifier = Identifier(model, self._client, self._block_tokens)
        self._workspace = Workspace()
        self._thread = threading.local()
        self._reasons_logged: set[str] = set()
        try:
            check_architecture(model)
            self._prepare()
        except Bypass as bypass:
            self._log_once(bypass)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.model(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):  # Copying asks before there is a model.
            raise AttributeError(name)
        member = getattr(self.model, name)
        if not inspect.ismethod(member):
            return member

        @functools.wraps(member)
        def call(*arguments: Any, **options: Any) -> Any:
            """`to` and `eval` return the model, and `model = model.to(...)` must stay cached."""
            result = member(*arguments, **options)
            return self if result is self.model else result

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        """Such as `generation_config`, which would have no effect here."""
        if name == "model" or name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)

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
        technique: Technique | None = None,
        **arguments: Any,
    ) -> Any:
        """Takes and returns what `model.generate` does. The new blocks are stored when it returns.

        `task` labels the traffic for eviction. Requests with different salts share nothing.
        `technique` is a Blend, Sparse, Offload or ReRoPE. It raises ValueError if it cannot serve.
        """
        if inputs is not None:
            arguments["inputs"] = inputs
        if generation_config is not None:
            arguments["generation_config"] = generation_config
        self._thread.reuse = Reuse()
        if technique is not None:
            output, loaded, stored = generate_with(
                technique, self.model, self._client, self._identifier, arguments, task, salt
            )
            self._thread.reuse = Reuse(loaded, stored)
            return output
        try:
            check_architecture(self.model)
            prompts = plain_prompts(self.model, arguments)
            if prompts.ids.shape[1] >= (limit := stable_length(self.model.config)):
                raise Bypass(f"the model's RoPE depends on the length, from {limit} tokens")
            identity = self._identifier.identify()
            if any(prompts.padding) and not identity.probe.ignores_padding:
                raise Bypass("left padding changes what the model computes")
        except Bypass as bypass:
            self._log_once(bypass)
            self._thread.reuse = Reuse(bypassed=str(bypass))
        else:
            batch = Batch(self._client, identity, prompts, salt, task)
            try:
                return self._generate_cached(batch, identity, prompts, arguments)
            except LoadFailed:  # It is raised in the first forward pass, before any token.
                self._thread.reuse = Reuse(bypassed="a copy to the GPU failed")
            finally:
                for row in batch.rows:
                    row.end_load()
        return self._plain_generate()(**arguments)

    def close(self) -> None:
        """Frees the spare memory, and closes the client unless it was the caller's."""
        if self._owns_client:
            self._client.close()
        self._workspace = Workspace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _plain_generate(self) -> Callable[..., Any]:
        """The model's own, even after `model.generate = cached.generate`."""
        generate: Callable[..., Any] = self.model.generate
        while isinstance(owner := getattr(generate, "__self__", None), CachedModel):
            generate = owner._first_generate
        return generate

    def _prepare(self) -> None:
        """Does now what the first request would wait for: hashing, and faulting in memory."""
        first = self._identifier.identify().probe.groups[0]
        if first.window is None and first.samples[0].is_cpu:
            context = getattr(self.model.config, "max_position_embeddings", _MAX_SPARE_BYTES)
            whole_context = context * bytes_per_token(first.samples)
            weights = sum(parameter.nbytes for parameter in self.model.parameters())
            self._workspace.reserve(min(whole_context, weights // 2, _MAX_SPARE_BYTES))

    def _generate_cached(
        self, batch: Batch, identity: Identity, prompts: Prompts, arguments: dict[str, Any]
    ) -> Any:
        batch.prefill(self.model, self._workspace)
        if prompts.copies > 1:  # Beams change places at each step, so only the prompts are stored.
            batch.end_recording()
            self._store(batch, identity, prompts.ids)
            return batch.generate_copies(self._plain_generate(), arguments)
        output = batch.generate(self._plain_generate(), arguments)
        self._store(
            batch, identity, output if isinstance(output, torch.Tensor) else output.sequences
        )
        return output

    def _store(self, batch: Batch, identity: Identity, sequences: torch.Tensor) -> None:
        stored_tokens = 0
        if (
            batch.end(sequences)
            and sequences.shape[1] <= stable_length(self.model.config)
            and identity.still_describes(self.model)
        ):
            stored_tokens = batch.store(sequences)
        self._thread.reuse = Reuse(sum(row.loaded_tokens for row in batch.rows), stored_tokens)

    def _log_once(self, bypass: Bypass) -> None:
        if str(bypass) not in self._reasons_logged:
            self._reasons_logged.add(str(bypass))
            log.warning("generating without ucmd: %s", printable(str(bypass)))
