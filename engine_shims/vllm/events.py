"""Has vLLM describe its requests' blocks, for the KV events that tell where ucmd has them."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from vllm.distributed import kv_events

from ucmd import KVCache, Namespace, _native
from ucmd.engine_shims.common.events.descriptions import fields_of
from ucmd.engine_shims.common.events.publisher import Publisher, Source
from ucmd.engine_shims.common.events.view import Chain
from ucmd.engine_shims.vllm.groups import Group
from ucmd.engine_shims.vllm.keys import Keys

_MEDIUMS = {_native.IN_DRAM: "CPU", _native.ON_SSD: "STORAGE"}
_MOST_WAITING = 4096


class Events:
    """For a scheduler whose events are on. Make it before the scheduler makes its publisher."""

    def __init__(
        self,
        config: Any,
        groups: list[Group],
        block_tokens: int,
        cache: Callable[[], KVCache | None],
    ) -> None:
        self._cache = cache
        # Routers go by the main attention.
        self._group = min(groups, key=lambda group: group.window is not None)
        self._block_tokens = block_tokens
        self._waiting: deque[tuple[Any, list[bytes]]] = deque(maxlen=_MOST_WAITING)
        self._publisher: Publisher | None = None
        self._await_stream(config.kv_events_config)

    def bind(self, manager: Any) -> None:
        self._pool = copy.copy(manager.block_pool)  # With a queue of its own, for our thread.
        self._pool.kv_event_queue = []
        self._kind = manager.kv_cache_event_metadata[self._group.source]

    def describe(self, request: Any, keys: Keys) -> None:
        """Only the scheduler's thread may read `keys`, which can hash as it is read."""
        self._waiting.append((request, keys.between(0, len(keys))))

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()

    def _await_stream(self, events_config: Any) -> None:
        """vLLM gives a connector no way to publish between steps."""
        factory = kv_events.EventPublisherFactory
        original, create = vars(factory)["create"], factory.create

        def create_and_notice(config: Any, *arguments: Any, **options: Any) -> Any:
            stream = create(config, *arguments, **options)
            if config is events_config:
                factory.create = original
                source = Source(kv_events, _MEDIUMS, self._namespace, self._new_chains)
                self._publisher = Publisher(stream, source)
            return stream

        factory.create = staticmethod(create_and_notice)

    def _namespace(self) -> Namespace | None:
        kv = self._cache()
        return kv.namespace if kv else None

    def _new_chains(self) -> Iterator[Chain]:
        group = self._group
        for _ in range(len(self._waiting)):
            request, keys = self._waiting.popleft()
            if not (count := len(keys)):
                continue
            size = self._block_tokens // group.step
            self._pool.emit_cached_block_events(request, count * group.step, size, group.source)
            event = self._pool.kv_event_queue.pop()
            event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = self._kind
            is_plain = not (request.lora_request or any(event.extra_keys or ()))
            yield Chain(keys, fields_of(event), is_plain)
