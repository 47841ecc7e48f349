"""Has SGLang describe its requests' pages, for the KV events that tell where ucmd has them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from sglang.srt.disaggregation import kv_events
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.mem_cache.utils import get_storage_hash_str

from ucmd import Namespace
from ucmd.engine_shims.common.events.descriptions import fields_of
from ucmd.engine_shims.common.events.publisher import Publisher, Source
from ucmd.engine_shims.common.events.view import Chain
from ucmd.engine_shims.sglang import plugin
from ucmd.engine_shims.sglang.owners import LONGEST_REQUEST_SECONDS, radix_key


@dataclass
class _Followed:
    req: Any
    since: float = field(default_factory=time.monotonic)
    has_run: bool = False


class Events:
    """It does nothing unless the plug-in finds that this rank publishes events."""

    def __init__(
        self, mediums: Mapping[int, str], namespace: Callable[[], Namespace | None]
    ) -> None:
        self._source = Source(kv_events, mediums, namespace, self._new_chains)
        self._publisher: Publisher | None = None
        self._followed: deque[_Followed] = deque()
        plugin.add_events(self)

    def start(self, stream: Any, tree: Any) -> None:
        theirs = tree.tree_core.kv_events
        naming = {
            n: getattr(theirs, n) for n in ("dynamo_format", "lora_names") if hasattr(theirs, n)
        }
        self._recorder = KVCacheEventRecorder(enabled=True, page_size=tree.page_size, **naming)
        self._hashes_pairs = tree.tree_core.is_eagle
        self._publisher = Publisher(stream, self._source)

    def follow(self, req: Any) -> None:
        if self._publisher:
            self._followed.append(_Followed(req))

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()
        self._publisher = None

    def _new_chains(self) -> Iterator[Chain]:
        """A request is described once it has run, and again with its reply."""
        oldest = time.monotonic() - LONGEST_REQUEST_SECONDS
        for _ in range(len(self._followed)):
            each = self._followed.popleft()
            finished = each.req.finished()
            if not finished and each.since > oldest:
                self._followed.append(each)
            if finished or (len(each.req.output_ids) and not each.has_run):
                each.has_run = True
                yield from self._describe(each.req)

    def _describe(self, req: Any) -> Iterator[Chain]:
        size, tokens = self._recorder.page_size, req.origin_input_ids + req.output_ids
        key = radix_key(req, tokens, self._hashes_pairs).page_aligned(size)
        if not len(key):
            return
        hashes = get_storage_hash_str(key, None, page_size=size)
        node = SimpleNamespace(key=key, parent=None, hash_value=hashes, event_hash_value=None)
        self._recorder.record_store(node)
        (event,) = self._recorder.take()
        is_plain = not (key.extra_key or key.cache_salt or req.multimodal_inputs)
        yield Chain(list(map(bytes.fromhex, hashes)), fields_of(event), is_plain)
