"""Makes a request's keys stand for its images, sounds and videos, and not for their ids.

vLLM's hashes have only each item's id. A client may choose it, and vLLM marks it as a client's
only if the request has no options for its media. So the keys also cover the processed data.
"""

import secrets
from collections import OrderedDict
from typing import Any
from weakref import WeakValueDictionary

from vllm.multimodal.hasher import MultiModalHasher

from ucmd.engine_shims.vllm.releases import media_has_data, media_id_is_hash

_REMEMBERED_IDS = 1 << 16
_UNKNOWN = b""  # For an id that has been used for different data, or whose data has no hash.


class Media:
    def __init__(self, config: Any) -> None:
        media = config.model_config.multimodal_config
        self._algorithm = media and media.mm_hasher_algorithm
        # An encoder in another engine finds its output by the id alone.
        self._encodes_here = config.ec_transfer_config is None
        self._private = secrets.token_bytes(32)
        self._contents: OrderedDict[str, bytes] = OrderedDict()
        self._hashed: WeakValueDictionary[str, Any] = WeakValueDictionary()

    def salt(self, feature: Any) -> bytes:
        """Known to this engine alone, unless the item's data is what the model will see."""
        name = feature.mm_hash or feature.identifier
        if not (media_has_data(feature) and self._encodes_here and media_id_is_hash(name)):
            return self._private
        # While vLLM caches an item, every request has the same object, which is hashed once.
        if name not in self._contents or self._hashed.get(name) is not feature.data:
            self._hashed[name] = feature.data
            self._note(name, feature.data.get_data())
        self._contents.move_to_end(name)
        return self._contents[name] or self._private

    def _note(self, name: str, data: dict[str, Any]) -> None:
        """vLLM's own caches go by the id, so they may answer for this data with another's KV."""
        try:
            content = MultiModalHasher.hash_kwargs(self._algorithm, **data).encode()
        except TypeError:  # A dtype that numpy lacks.
            content = _UNKNOWN
        if self._contents.setdefault(name, content) != content:
            self._contents[name] = _UNKNOWN
        if len(self._contents) > _REMEMBERED_IDS:
            self._contents.popitem(last=False)
