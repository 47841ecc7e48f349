"""What a technique is given for one request, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ucmd.engine_shims.common.layer_kv import LayerKV
from ucmd.engine_shims.transformers.beyond.decoder import Decoder
from ucmd.ipc.client.client import Client
from ucmd.ipc.client.keys import block_hashes
from ucmd.ipc.client.kv_cache import KVCache
from ucmd.ipc.client.namespace import Namespace


@dataclass
class Request:
    config: Any
    decoder: Decoder
    sample: LayerKV
    prompt_tokens: int
    max_tokens: int  # Of the prompt and the reply together.
    client: Client
    exact: Namespace  # That of ordinary prefixes, which no technique stores in.
    salt: str | bytes | None
    task: str | None
    model_unchanged: Callable[..., bool]  # As `Identity.still_describes`.
    loaded_tokens: int = 0
    stored_tokens: int = 0

    @property
    def block(self) -> int:
        return self.exact.block_tokens

    def whole_blocks(self, tokens: int) -> int:
        """`tokens`, rounded up to the end of a block."""
        return -(-tokens // self.block) * self.block

    def keys(self, ids: Tensor) -> Sequence[bytes]:
        return block_hashes(ids, self.block, self.salt)

    def bind(self, layers: Sequence[LayerKV], contents: str | None) -> KVCache:
        """Binds the layers in the namespace of these `contents`, or with None, the exact one."""
        exact, extra = self.exact, {"contents": contents} if contents else {}
        tensors = [tensor for layer in layers for tensor in layer.blocks(self.block)]
        return self.client.register(
            exact.model,
            tensors,
            self.block,
            facts={**exact.facts, **extra},
            names=exact.names,
            labels={**extra, **exact.labels},
        )


class Run(ABC):
    """One request's state. It is fed the prompt, and then each token of the reply."""

    @abstractmethod
    def feed(self, ids: Tensor) -> Tensor:
        """Takes the next tokens, and returns the last one's final hidden state, as one row."""

    def close(self) -> None:  # noqa: B027  Most have nothing to end.
        """Ends its transfers and its holds."""


class Technique(ABC):
    rotates_keys: ClassVar[bool] = False

    @abstractmethod
    def start(self, request: Request) -> Run:
        """Raises ValueError if its settings do not suit the request."""
