"""`ucmctl ls`, `ucmctl flush` and `ucmctl purge`."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console

from ucmd.ctl.stats_view import namespace_table
from ucmd.ctl.status import JsonFlag, SocketOption
from ucmd.ipc import control
from ucmd.ipc.text import format_size, printable

_SILENCE_SECONDS = 120.0  # The last step of a flush or a purge waits for the drives.
_SHORTEST_DIGEST = 8


def ls(as_json: JsonFlag = False, socket: SocketOption = None) -> None:
    """List the namespaces, with their sizes and hits."""
    namespaces = control.ask(socket, "stats")["namespaces"]
    if as_json:
        print(json.dumps(namespaces, indent=2))
    else:
        Console().print(namespace_table(namespaces) if namespaces else "The cache is empty.")


def flush(socket: SocketOption = None) -> None:
    """Return once the SSD and the shared stores have what DRAM holds now."""
    control.ask(socket, "ping")
    with (
        control.connect(control.candidate_sockets(socket), _SILENCE_SECONDS) as connection,
        Console(stderr=True).status("Flushing") as status,
    ):
        reply = control.call(connection, "flush")
        while "unwritten_bytes" in reply:
            blocks = reply.get("unsent_blocks")
            left = f"{blocks:,} blocks" if blocks else format_size(reply["unwritten_bytes"])
            status.update(f"Flushing: {left} queued")
            reply = control.receive(connection)
    if "error" in reply:
        raise OSError(reply["error"])
    ssd = reply["ssd"]
    for store in reply["stores"]:
        print(printable(f"{store['url']} has been sent what DRAM holds."))
    if not ssd["drives"]:
        if not reply["stores"]:
            print("There is no SSD tier or shared store, so there is nothing to flush.")
        return
    print(f"The SSD tier has {ssd['blocks']:,} blocks, in {format_size(ssd['used_bytes'])}.")
    for drive in ssd["drives"]:
        if drive["state"] != "serving":
            print(
                printable(f"{drive['directory']} took no more: {drive['error'] or drive['state']}")
            )


def purge(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A model as `ls` names it, with or without its @revision, or a namespace."
        ),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Purge every model.")] = False,
    socket: SocketOption = None,
) -> None:
    """Remove a model's blocks, or all, from every tier of this host."""
    if everything == (model is not None):
        raise ValueError("name one model to purge, or pass --all")
    stats = control.ask(socket, "stats")
    digests = None if model is None else _digests_of(model, stats["namespaces"])
    purged = control.ask(socket, "purge", _SILENCE_SECONDS, namespaces=digests)
    print(
        f"Purged {purged['dram_blocks']:,} blocks from DRAM and {purged['ssd_blocks']:,} from SSD."
    )
    for directory in purged["missed"]:
        print(printable(f"{directory} is not in service, so it was not purged."))
    for store in stats["stores"]:
        print(printable(f"{store['url']} is shared with other hosts, so it was not purged."))


def _digests_of(name: str, namespaces: list[dict[str, Any]]) -> list[bytes]:
    digests = [
        bytes.fromhex(space["digest"])
        for space in namespaces
        if name == space["model"]
        or space["model"].startswith(f"{name}@")
        or (len(name) >= _SHORTEST_DIGEST and space["digest"].startswith(name))
    ]
    if not digests:
        raise ValueError(f"no model or namespace is called {name!r}; `ucmctl ls` lists them")
    return digests
