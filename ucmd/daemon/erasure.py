"""Erases what evicted blocks have left in the arena. csrc/cache/erasure.h says how."""

import threading
import time

from ucmd import _native
from ucmd.daemon.attachments import Attachments
from ucmd.ipc.text import format_size

_PATIENCE_SECONDS = 10.0
_RETRY_SECONDS = 0.02


def erase_arena(
    rings: _native.RingServer,
    arena: _native.Mapping,
    clients: Attachments,
    no_resize: threading.Lock,
) -> None:
    """Zeroes every byte that is no part of a hit, while engines go on.

    Pages that somebody is copying are waited for. If none of those comes free in time, it raises
    OSError, with all the rest erased.
    """
    with no_resize:
        _erase(_native.Erasure(rings, arena), clients)


def _erase(erasure: _native.Erasure, clients: Attachments) -> None:
    fewest, deadline = None, 0.0
    while left := erasure.run_pass():
        if left != fewest:
            fewest, deadline = left, time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() >= deadline:
            ids = erasure.holders()
            holders = " and ".join(str(each) for each in clients.snapshot() if each.id in ids)
            raise OSError(
                f"the blocks are gone, but {format_size(left)} of DRAM is not erased, because it "
                f"is pinned by {holders or 'a drive, a store or a client of the last daemon'}; "
                "continue or end that, and run `ucmctl purge --erase-only`"
            )
        time.sleep(_RETRY_SECONDS)
