"""Serves the errands that come down each line, until a line closes or the store fails.

The arguments are the lines' descriptors. The URL comes down the first, where `ps` cannot see it.
"""

import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ucmd.backends.arena import view_of
from ucmd.backends.shared import SharedStore
from ucmd.backends.shared.url import StoreUrl
from ucmd.courier.carrier import Carrier
from ucmd.ipc import control
from ucmd.ipc.attachment import Attachment

_DAEMON_SECONDS = 30.0
_PING = ["ucmd-ping"]


def _reason(error: BaseException) -> str:
    return str(error)[:1000].strip() or type(error).__name__


def _run(line: socket.socket, work: Callable[[], object]) -> NoReturn:
    """Exiting is the one sure way to stop a store's threads from touching the arena."""
    try:
        work()
    except Exception as error:
        control.send(line, {"error": _reason(error)})
    finally:
        os._exit(1)


def _serve(line: socket.socket, store: SharedStore, carrier: Carrier) -> None:
    while True:
        errand, refusal = control.receive(line), None
        if "fetch" in errand:
            for counts in carrier.fetch(*errand["fetch"]):
                control.send(line, {"counts": counts})
        elif "send" in errand:
            try:
                for counts in carrier.send(*errand["send"]):
                    control.send(line, {"counts": counts})
            except Exception as error:  # A store that is full can still be read.
                refusal = _reason(error)
        if refusal or not errand:
            store.contains(_PING)
        control.send(line, {"done": True, "refusal": refusal})


def _await_hang_up(line: socket.socket) -> None:
    poll = select.poll()
    poll.register(line, select.POLLHUP)
    poll.poll()


def _start(lines: list[socket.socket]) -> None:
    # Opening a store may hang, and a daemon that has gone cannot kill this process.
    threading.Thread(target=_run, args=(lines[0], lambda: _await_hang_up(lines[0]))).start()
    orders = control.receive(lines[0])
    url = StoreUrl(**orders["url"])
    store: SharedStore = url.load()(url.url)
    store.contains(_PING)
    attachment = Attachment([Path(orders["socket"])], _DAEMON_SECONDS)
    arena = view_of(attachment.arena)
    store.register(arena)
    carrier = Carrier(store, attachment.session, arena, url.compress)
    control.send(lines[0], {"done": True, "refusal": None})
    for line in lines:
        work = (line, lambda line=line: _serve(line, store, carrier))
        threading.Thread(target=_run, args=work).start()
    try:
        while True:
            attachment.next_notice(3600)
    finally:
        os._exit(1)


if __name__ == "__main__":
    all_lines = [socket.socket(fileno=int(number)) for number in sys.argv[1:]]
    _run(all_lines[0], lambda: _start(all_lines))
