"""The daemon's side of `ucmctl pins`."""

import time
from typing import Any

from ucmd import _native
from ucmd.daemon.report import Reporter
from ucmd.ipc.wire import control


def serve_pins(
    rings: _native.RingServer, reporter: Reporter, request: control.Message
) -> control.Message:
    """Ends the pins in `end`, which is a list of ids or True for all. Lists the rest."""
    end = request.get("end") or []
    if end is not True and not isinstance(end, list):
        raise control.MalformedMessage("pins are ended by a list of ids")
    names = {space["digest"]: space["name"] for space in reporter.namespaces(brief=True)}
    left: list[dict[str, Any]] = []
    ended = 0
    for number, digest, blocks, size, until in rings.pins():
        name = f"{number:016x}"
        if end is True or name in end:
            ended += rings.unpin(number)
            continue
        left.append(
            {
                "id": name,
                "model": names.get(digest.hex(), ""),
                "namespace": digest.hex(),
                "blocks": blocks,
                "bytes": size,
                "seconds_left": round(max(until / 1000 - time.time(), 0), 3),
            }
        )
    return {"pins": left, "ended": ended}
