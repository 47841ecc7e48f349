"""`ucmctl ping` and `ucmctl stats`."""

import json
import time
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from ucmd.commands import seconds_option
from ucmd.ctl.stats_view import new_console, rates, render
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control

SocketOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATH", help="The daemon's socket. Default: UCM_SOCKET.", show_default=False
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_ANSWER_SECONDS = 2.0


def wait_until_serving(socket: control.SocketPath | None, seconds: float) -> control.Message:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return control.ask(socket, "ping", _ANSWER_SECONDS)
        except control.DaemonUnavailable:
            if not time.monotonic() < deadline:
                raise
        time.sleep(0.02)


def ping(
    wait: Annotated[float, seconds_option("Keep trying this long.")] = 0,
    socket: SocketOption = None,
) -> None:
    """Exit with 0 once the daemon serves."""
    daemon = wait_until_serving(socket, wait)
    print(printable(f"ucmd {daemon['version']} is serving on {daemon['socket']}"))


def stats(
    as_json: JsonFlag = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh every second, with rates.")
    ] = False,
    socket: SocketOption = None,
) -> None:
    """Show the tiers, the models and the clients."""
    console = new_console()
    if watch:
        _watch(console, socket, as_json)
    elif as_json:
        print(json.dumps(control.ask(socket, "stats"), indent=2))
    else:
        console.print(render(control.ask(socket, "stats")))


def _watch(console: Console, socket: str | None, as_json: bool) -> None:
    """Goes on through a restart of the daemon. JSON comes as one object to a line."""
    in_place = console.is_terminal and not as_json
    earlier = None
    live = Live(console=console, auto_refresh=False)
    try:
        if in_place:
            live.start()
        while True:
            try:
                current = control.ask(socket, "stats")
            except control.DaemonUnavailable as error:
                current = {"error": str(error)}
            if as_json:
                per_second = None if "error" in current else rates(current, earlier)
                print(json.dumps(current | {"per_second": per_second}), flush=True)
            else:
                view = (
                    Text(printable(current["error"]))
                    if "error" in current
                    else render(current, earlier)
                )
                live.update(view, refresh=True) if in_place else console.print(view)
            earlier = current
            time.sleep(1)
    except KeyboardInterrupt:
        pass
    finally:
        live.stop()
