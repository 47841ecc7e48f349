"""A daemon with one drive, in a temporary directory."""

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ucmd.ctl.private_daemon import PrivateDaemon
from ucmd.ipc.wire import control

_PATIENCE_SECONDS = 120

logging.getLogger("ucmd").setLevel(logging.ERROR)  # These daemons are killed on purpose.


@contextlib.contextmanager
def daemon_with(dram: int, ssd: int, *flags: str) -> Iterator[PrivateDaemon]:
    with tempfile.TemporaryDirectory(prefix="ucmd-") as directory:
        drive = ["--ssd", f"{directory}:{ssd}"] if ssd else []
        with PrivateDaemon(Path(directory), "--dram", str(dram), *drive, *flags) as daemon:
            yield daemon


def flush(socket: Path) -> Any:
    with control.connect([socket], _PATIENCE_SECONDS) as connection:
        reply = control.call(connection, "flush")
        while "unwritten_bytes" in reply:
            reply = control.receive(connection)
    return reply["ssd"]


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the daemon did not get there")
        time.sleep(0.005)
