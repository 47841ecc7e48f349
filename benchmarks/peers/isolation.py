"""Keeps the peers off the network, since some bind every address or report usage by default."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_LOG_LEVEL": "ERROR",
}
_MARK = "UCMD_BENCH_ISOLATED"
_START_SECONDS = 60


def restart_with_only_loopback() -> None:
    """Replaces this process by the same command in a network namespace of its own."""
    if os.environ.get(_MARK) == str(os.getpid()):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        return
    # Root needs no user namespace, and in one it would lose the right to lock memory.
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    environment = {**os.environ, **_ENVIRONMENT, _MARK: str(os.getpid())}
    os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], environment)


@contextlib.contextmanager
def server(command: Sequence[str], ready: Callable[[], bool]) -> Iterator[None]:
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()


def listens_on_loopback(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
