"""Runs the checks, and prints what they find."""

import contextlib
import json
import os
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.text import Text

from ucmd.ctl.doctor import engines, host, namespaces
from ucmd.ctl.doctor.finding import Finding, ok
from ucmd.ctl.status import JsonFlag, SocketOption
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control
from ucmd.ipc.wire.identity import PROBE

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}
_PROBE_MODEL = "ucmctl-doctor"
_PROBE_SECONDS = 5.0


def doctor(as_json: JsonFlag = False, socket: SocketOption = None) -> None:
    """Check the daemon, its host and its engines. Exit with 0 unless there is an error."""
    findings = list(_examine(socket))
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        console = Console(soft_wrap=True)
        for level, text, fix in findings:
            console.print(Text.assemble((f"{level:8}", _STYLES[level]), printable(text)))
            if fix:
                console.print(Text(f"{'':8}Fix: {printable(fix)}"))
    raise typer.Exit(any(finding.level == "error" for finding in findings))


def _examine(socket: str | None) -> Iterator[Finding]:
    try:
        stats = control.ask(socket, "stats")
    except control.DaemonUnavailable as error:
        yield Finding("error", str(error), _how_to_reach(error))
        yield from host.before_a_start()
        return
    yield ok(f"ucmd {stats['daemon']['version']} answers on {stats['daemon']['socket']}.")
    yield _round_trip(socket)
    yield from host.check(stats)
    everything = stats
    if stats["unlisted_namespaces"]["count"]:  # A quota may cover only those.
        everything = stats | control.ask(socket, "namespaces", 60, brief=True)
    yield from engines.check(everything)
    yield from namespaces.check(stats["namespaces"])


def _how_to_reach(unavailable: control.DaemonUnavailable) -> str:
    if isinstance(unavailable, control.OtherProtocol):
        return (
            "Upgrade the older of the two. Restart the daemon once it is upgraded, and the "
            "engines of its new release attach by themselves."
        )
    error = str(unavailable)
    if "Permission denied" in error or "refuses" in error:
        return "Do as that says, for this user and for each one who runs an engine."
    if "does not answer" in error:
        return "It is stopped or starved. Restart it; DRAM stays warm."
    return "Start it, with `systemctl start ucmd` or `ucmd`, or set UCM_SOCKET to its socket."


def _round_trip(socket: str | None) -> Finding:
    """As an engine would, with one small block that is purged afterwards."""
    import numpy as np

    from ucmd.ipc.client.client import Client

    fix = "See the daemon's log. If clients hold all of DRAM, raise --dram or lower --hold-seconds."
    pool, keys = np.zeros((2, 64), np.uint8), [os.urandom(16)]
    identity = {"engine": "ucmctl doctor", "role": PROBE}
    pool[0] = list(os.urandom(64))
    try:
        with Client(
            socket, required=True, timeout=_PROBE_SECONDS, copy_threads=1, identity=identity
        ) as client:
            kv = client.register(
                f"{_PROBE_MODEL}@private:{os.urandom(16).hex()}", [pool], block_tokens=1
            )
            kv.store(keys, [0], essential=True).wait()
            kv.load(keys, [1]).wait()
            spaces = control.ask(socket, "stats")["namespaces"]
        own = [
            bytes.fromhex(each["digest"]) for each in spaces if each["model"] == kv.namespace.model
        ]
        # This may queue behind a long purge, and a private block goes by itself anyway.
        with contextlib.suppress(control.DaemonUnavailable):
            control.ask(socket, "purge", namespaces=own, erase=False)
    except OSError as error:
        fix = "Do as that says, or see the daemon's log."
        return Finding("error", f"This process cannot use the cache: {error}", fix)
    if not np.array_equal(*pool):
        return Finding("error", "A block that was just stored did not load.", fix)
    return ok("A block was stored and loaded.")
