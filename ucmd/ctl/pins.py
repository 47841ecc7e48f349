"""`ucmctl pins`."""

import json
from typing import Annotated

import typer

from ucmd.ctl.stats_view import new_console, pin_table
from ucmd.ctl.status import JsonFlag, SocketOption
from ucmd.ipc.wire import control

_ANSWER_SECONDS = 30.0


def pins(
    end: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="End this pin. Repeat it for more.")
    ] = None,
    end_all: Annotated[bool, typer.Option("--end-all", help="End every pin.")] = False,
    as_json: JsonFlag = False,
    socket: SocketOption = None,
) -> None:
    """List the pinned prefixes, or end pins. Their blocks stay until they are evicted."""
    control.ask(socket, "ping")
    reply = control.ask(socket, "pins", _ANSWER_SECONDS)
    if unknown := set(end or ()) - {pin["id"] for pin in reply["pins"]}:
        raise ValueError(f"there is no pin {min(unknown)!r}; `ucmctl pins` lists them")
    if end or end_all:
        reply = control.ask(socket, "pins", _ANSWER_SECONDS, end=end_all or end)
    if as_json:
        print(json.dumps(reply["pins"], indent=2))
    elif end or end_all:
        print(f"Ended {reply['ended']:,} of {reply['ended'] + len(reply['pins']):,} pins.")
    else:
        new_console().print(pin_table(reply["pins"]) if reply["pins"] else "Nothing is pinned.")
