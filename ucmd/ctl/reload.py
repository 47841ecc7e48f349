"""`ucmctl reload`."""

from typing import Annotated

import typer

from ucmd.ctl.confirmation import YesFlag, confirm_removal
from ucmd.ctl.contents import ask_at_length
from ucmd.ctl.status import SocketOption
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control


def reload(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check the file, and say what would change.")
    ] = False,
    yes: YesFlag = False,
    socket: SocketOption = None,
) -> None:
    """Apply the configuration file to the running daemon."""
    control.ask(socket, "ping")
    reply = ask_at_length(socket, "reload", "Checking", dry_run=True)
    confirm_removal(reply["losses"], yes or dry_run)
    if not dry_run:
        reply = ask_at_length(socket, "reload", "Reloading")
    for change in reply["changes"]:
        print(printable(f"{'Would change' if dry_run else 'Changed'} {change}"))
    if not reply["changes"]:
        print("Nothing has changed.")
    for note in reply["notes"]:
        print(printable(f"Note: {note}."))
