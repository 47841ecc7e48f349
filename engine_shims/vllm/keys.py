"""A request's keys: vLLM's default block hashes, and the contents of its adapter and its media."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

from vllm.utils import hashing
from vllm.v1.core import kv_cache_utils

from ucmd.engine_shims.vllm import releases
from ucmd.engine_shims.vllm.adapters import Adapters
from ucmd.engine_shims.vllm.media import Media

_DEFAULT_SEED = hashing.sha256(kv_cache_utils.DEFAULT_NONE_HASH_SEED)


class Keys:
    """Grows with its request. `salts` are ascending, each with the first block that it is for."""

    def __init__(self, hashed: Any, step: int, salts: list[tuple[int, bytes]]) -> None:
        self._hashed = hashed
        self._step = step
        self._salts = salts

    def __len__(self) -> int:
        return len(self._hashed.block_hashes) // self._step

    def between(self, start: int, end: int) -> list[bytes]:
        step = self._step
        keys: list[bytes] = self._hashed.block_hashes[start * step + step - 1 : end * step : step]
        until = len(keys)
        for first, salt in reversed(self._salts):
            since = min(max(first - start, 0), until)
            keys[since:until] = [sha256(salt + key).digest() for key in keys[since:until]]
            until = since
        return keys


class KeyMaker:
    def __init__(
        self, config: Any, adapters: Adapters, hash_tokens: int, block_tokens: int
    ) -> None:
        self._block_tokens = block_tokens
        self._step = block_tokens // hash_tokens
        self._lookahead = releases.hash_lookahead_tokens(config)
        self._hasher = releases.block_hasher(hash_tokens, _default_hash, self._lookahead)
        self._adapters = adapters
        self._media = Media(config)
        media = config.model_config.multimodal_config
        # With both of its caches off, vLLM numbers images instead of hashing them.
        self._hashes_media = (
            config.cache_config.enable_prefix_caching or not media or media.mm_processor_cache_gb
        )

    def keys_of(self, request: Any) -> Keys | None:
        """None if no key can stand for what the request computes."""
        salt = self._adapters.salt(request) if request.lora_request else b""
        # A streaming session takes back tokens that it has hashed.
        if salt is None or request.resumable or (request.mm_features and not self._hashes_media):
            return None
        salts = [(0, salt)] if salt else []
        for feature in request.mm_features:  # The text before an item shares as any text does.
            salt = sha256(salt + self._media.salt(feature)).digest()
            first_token = max(feature.mm_position.offset - self._lookahead, 0)
            salts.append((first_token // self._block_tokens, salt))
        # The seed is hashed with the engine's algorithm, so this compares both.
        is_default = kv_cache_utils.NONE_HASH == _DEFAULT_SEED
        return Keys(request if is_default else _Rehashed(request, self._hasher), self._step, salts)


class _Rehashed:
    """A request as vLLM's hasher sees it, with block hashes of its own."""

    def __init__(self, request: Any, hasher: Callable[[Any], list[bytes]]) -> None:
        self._view = _RequestView(request)
        self._hasher = hasher

    @property
    def block_hashes(self) -> list[bytes]:
        self._view.block_hashes += self._hasher(self._view)
        return self._view.block_hashes


class _RequestView:
    def __init__(self, request: Any) -> None:
        self._request = request
        self.block_hashes: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def _default_hash(fields: tuple[Any, ...]) -> Any:
    if fields[0] is kv_cache_utils.NONE_HASH:
        fields = (_DEFAULT_SEED, *fields[1:])
    return hashing.sha256(fields)
