"""Mooncake Store. The daemon lends it no memory, so nothing is lost with the daemon."""

import socket
import threading
from collections.abc import Sequence
from urllib.parse import urlsplit

import numpy as np
from mooncake.store import MooncakeDistributedStore

from ucmd.backends.compression import scatter
from ucmd.backends.shared.store import Records, SharedStore
from ucmd.backends.shared.url import options_of

_DEFAULT_PORT = 50051
_MISSING = (-704, -703, -707)  # No such object; not yet complete; its lease ran out in the read.
_TRANSFER_FAILED = -800  # One that timed out may still land, so the courier must then exit.
_TOO_LONG = -600


class MooncakeStore(SharedStore):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        master = parts.hostname, parts.port or _DEFAULT_PORT
        # This fails with a reason, unlike `setup`, and finds the address that peers can reach.
        with socket.create_connection(master, timeout=5) as connection:
            own_address = connection.getsockname()[0]
        self._store = MooncakeDistributedStore()
        settings = {
            "master_server_addr": f"{master[0]}:{master[1]}",
            "local_hostname": own_address,
            "metadata_server": "P2PHANDSHAKE",
            "global_segment_size": "0",
            **options_of(url),
        }
        _check("setup", [self._store.setup(settings)])
        self._arena = range(0)
        self._thread = threading.local()

    def register(self, arena: memoryview) -> None:
        self._arena = range(_address(arena), _address(arena) + len(arena))
        _check("register_buffer", [self._store.register_buffer(self._arena.start, len(arena))])

    def contains(self, names: Sequence[str]) -> list[bool]:
        return list(map(bool, _check("batch_is_exist", self._store.batch_is_exist(list(names)))))

    def put(self, records: Records) -> None:
        staged, copies = self._stage(records)
        for buffer, copy in copies:
            scatter(buffer, [copy])
        _check("put", self._store.batch_put_from_multi_buffers(*_columns(staged)))

    def get(self, records: Records) -> list[int]:
        staged, copies = self._stage(records)
        codes = self._store.batch_get_into_multi_buffers(*_columns(staged))
        # It also fails a record that is shorter than its buffers, as a compressed one is.
        again = [at for at, code in enumerate(codes) if code in (_TRANSFER_FAILED, _TOO_LONG)]
        fitted = {}
        for at in again:
            name, buffers = staged[at]
            size = self._store.get_size(name)
            if codes[at] == _TOO_LONG:
                codes[at] = size
            elif 0 < size < sum(map(len, buffers)):
                fitted[at] = name, _leading(buffers, size)
        if fitted:
            retried = self._store.batch_get_into_multi_buffers(*_columns(list(fitted.values())))
            for at, code in zip(fitted, retried, strict=True):
                codes[at] = code
        for buffer, copy in copies:
            scatter(copy, [buffer])
        return _check("get", [0 if code in _MISSING else code for code in codes])

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self._store.remove(name, force=True)

    def _stage(self, records: Records) -> tuple[Records, list[tuple[memoryview, memoryview]]]:
        """RDMA needs registered memory, so each buffer outside the arena gets a stand-in."""
        outside = [b for _, buffers in records for b in buffers if _address(b) not in self._arena]
        spare, copies = self._spare(sum(map(len, outside))), {}
        for buffer in outside:
            copies[id(buffer)], spare = spare[: len(buffer)], spare[len(buffer) :]
        staged = [(name, [copies.get(id(b), b) for b in buffers]) for name, buffers in records]
        return staged, [(buffer, copies[id(buffer)]) for buffer in outside]

    def _spare(self, size: int) -> memoryview:
        spare: memoryview | None = getattr(self._thread, "spare", None)
        if spare is None or len(spare) < size:
            if spare is not None:
                self._store.unregister_buffer(_address(spare))
            spare = self._thread.spare = memoryview(bytearray(2 * size + 1))
            _check("register_buffer", [self._store.register_buffer(_address(spare), len(spare))])
        return spare


def _address(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


def _leading(buffers: Sequence[memoryview], size: int) -> list[memoryview]:
    parts = []
    for buffer in buffers:
        parts += [buffer[:size]] if size > 0 else []
        size -= len(buffer)
    return parts


def _columns(records: Records) -> tuple[list[str], list[list[int]], list[list[int]]]:
    return (
        [name for name, _ in records],
        [list(map(_address, buffers)) for _, buffers in records],
        [list(map(len, buffers)) for _, buffers in records],
    )


def _check(call: str, codes: list[int]) -> list[int]:
    if (worst := min(codes, default=0)) < 0:
        raise OSError(f"its {call} returned {worst}; check its master and its segments")
    return codes
