"""What a command says and asks before it destroys data."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ucmd.ipc.text import printable

YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")]


def confirm_removal(losses: Sequence[str], yes: bool) -> None:
    """Only a person is asked. For a script it is only said, on standard error."""
    for loss in losses:
        print(printable(f"This removes {loss}."), file=sys.stderr)
    if losses and not yes and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        typer.confirm("Go on?", abort=True, err=True)
