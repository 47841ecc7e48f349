"""The command itself: it follows the daemon's feed, and writes a line for each request."""

import contextlib
import gzip
import io
import json
import math
import signal
import socket as sockets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import typer
from rich.console import Console

from ucmd.ctl.output import ForceFlag, create
from ucmd.ctl.status import SocketOption
from ucmd.ctl.trace.assembler import Assembler, Request
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control

_ANSWER_SECONDS = 10.0
_MAX_UNIQUE_BLOCKS = 10_000_000  # Numbering them takes this process about 2 GB.


def trace(
    file: Annotated[
        Path | None, typer.Argument(help="Gzipped if it ends in .gz. Default: standard output.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Stop after this long. Default: at Ctrl-C.")
    ] = None,
    force: ForceFlag = False,
    socket: SocketOption = None,
) -> None:
    """Record the daemon's requests for `simulate`, with no tokens, text or hashes."""
    if seconds is not None and not seconds > 0:
        raise ValueError(f"--seconds must be positive, not {seconds}")
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    with control.connect(control.candidate_sockets(socket), _ANSWER_SECONDS) as connection:
        control.call(connection, "trace")
        with _open(file, force) as output:
            recording = _Recording(connection, output)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: recording.stop())
            console.print("Recording. Ctrl-C ends it.")
            try:
                with console.status("") as status:
                    for _ in recording.follow(seconds or math.inf):
                        status.update(f"{recording.requests:,} requests")
            finally:
                recording.write(everything=True)
                where = f" to {printable(str(file))}" if file else ""
                console.print(f"Wrote {recording.requests:,} requests{where}.")
    if recording.dropped:
        console.print(f"It lacks {recording.dropped:,} lookups and transfers, which came too fast.")
    if recording.full:
        console.print(f"It ended at the limit of {_MAX_UNIQUE_BLOCKS:,} unique blocks.")


@contextlib.contextmanager
def _open(file: Path | None, force: bool) -> Iterator[IO[str]]:
    if file is None:
        yield sys.stdout
        return
    with (
        create(file, force, private=True) as raw,
        gzip.open(raw, "wt", 6) if file.suffix == ".gz" else io.TextIOWrapper(raw) as text,
    ):
        yield text


class _Recording:
    def __init__(self, connection: control.Connection, output: IO[str]) -> None:
        self._connection = connection
        self._output = output
        self._assembler = Assembler()
        self._block_tokens: dict[bytes, int] = {}  # By family.
        self._first_seconds: float | None = None
        self._written = 0
        self.dropped = 0

    @property
    def requests(self) -> int:
        return self._written + self._assembler.open_requests

    @property
    def full(self) -> bool:
        return self._assembler.unique_blocks >= _MAX_UNIQUE_BLOCKS

    def stop(self) -> None:
        """The daemon answers with a last batch."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(sockets.SHUT_WR)

    def follow(self, seconds: float) -> Iterator[None]:
        """Yields after each batch."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                batch = control.receive(self._connection)
            except OSError as error:
                raise control.DaemonUnavailable(f"the daemon stopped answering ({error})") from None
            if "error" in batch:
                raise control.DaemonUnavailable(f"the daemon ended the trace: {batch['error']}")
            self.dropped += batch["dropped"]
            for note in batch["notes"]:
                self._learn_block_tokens(note["namespace"])
                self._assembler.add(note)
            self.write()
            if batch["last"]:
                return
            if self.full or time.monotonic() >= deadline:
                self.stop()
            yield

    def write(self, everything: bool = False) -> None:
        for request in self._assembler.finished(everything):
            self._output.write(json.dumps(self._line(request), separators=(",", ":")) + "\n")
            self._written += 1

    def _learn_block_tokens(self, family: bytes) -> None:
        """A note names its namespace's family. One that the daemon has forgotten gets 0."""
        if family in self._block_tokens:
            return
        self._block_tokens[family] = 0
        reply = control.ask(self._connection.path, "stats")
        if all(space["family"] != family.hex() for space in reply["namespaces"]):
            reply = control.ask(self._connection.path, "namespaces", 60)
        for space in reply["namespaces"]:
            with contextlib.suppress(ValueError, TypeError, KeyError):  # A client wrote it.
                tokens = int(json.loads(space["description"])["block_tokens"])
                self._block_tokens[bytes.fromhex(space["family"])] = tokens

    def _line(self, request: Request) -> dict[str, object]:
        if self._first_seconds is None:
            self._first_seconds = request.seconds
        block_tokens = self._block_tokens[request.namespace]
        return {
            "timestamp": round(1000 * (request.seconds - self._first_seconds)),
            **({"task": request.task} if request.task else {}),
            "input_length": (len(request.ids) - request.decoded_blocks) * block_tokens,
            "output_length": request.reply_tokens or request.decoded_blocks * block_tokens,
            "block_tokens": block_tokens,
            "block_bytes": request.block_bytes,
            "decoded_blocks": request.decoded_blocks,
            **({"engine_blocks": request.engine_blocks} if request.engine_blocks else {}),
            **({"computed_blocks": request.computed_blocks} if request.computed_blocks else {}),
            **({"groups": request.groups} if request.groups else {}),
            "hash_ids": request.ids,
        }
