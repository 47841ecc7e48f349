"""openYuanrong's data system, through a worker."""

from collections.abc import Sequence
from urllib.parse import urlsplit

import numpy as np
from yr.datasystem import KVClient, WriteMode

from ucmd.backends.compression import scatter
from ucmd.backends.shared.store import Records, SharedStore
from ucmd.backends.shared.url import options_of

_DEFAULT_PORT = 31501
_NOT_FOUND = "Key not found"  # Its exceptions have only text.


class YuanrongStore(SharedStore):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._worker = KVClient(
            parts.hostname, parts.port or _DEFAULT_PORT, connect_timeout_ms=5000, **options_of(url)
        )
        self._worker.init()

    def contains(self, names: Sequence[str]) -> list[bool]:
        return list(self._worker.exist(list(names)))

    def put(self, records: Records) -> None:
        sizes = [sum(map(len, buffers)) for _, buffers in records]
        names = [name for name, _ in records]
        targets = self._worker.mcreate(names, sizes, WriteMode.NONE_L2_CACHE_EVICT)
        for target, (_, buffers) in zip(targets, records, strict=True):
            np.concatenate(
                [np.frombuffer(buffer, np.uint8) for buffer in buffers],
                out=np.frombuffer(target.MutableData(), np.uint8),
            )
        self._worker.mset_buffer(targets)

    def get(self, records: Records) -> list[int]:
        try:
            found = self._worker.get_read_only_buffers([name for name, _ in records])
        except RuntimeError as error:
            if _NOT_FOUND in str(error):
                return [0] * len(records)
            raise
        return [
            0 if source is None else scatter(source.immutable_data(), buffers)
            for source, (_, buffers) in zip(found, records, strict=True)
        ]

    def delete(self, names: Sequence[str]) -> None:
        self._worker.delete(list(names))
