"""A daemon of a command's own, which leaves the host's daemon and its contents alone."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ucmd.ctl.status import wait_until_serving
from ucmd.ipc.control import DaemonUnavailable


@contextlib.contextmanager
def private_daemon(*flags: str) -> Iterator[Path]:
    """Yields its socket. Its arena is a memfd, so nothing is left behind however it ends."""
    with tempfile.TemporaryDirectory(prefix="ucmd-") as directory:
        socket, log = Path(directory, "ucmd.sock"), Path(directory, "log")
        command = [sys.executable, "-P", "-m", "ucmd.daemon", "--socket", str(socket)]
        with log.open("w") as output:
            daemon = subprocess.Popen([*command, "--backing", "memfd", *flags], stderr=output)
        try:
            while not _serves(socket):
                if daemon.poll() is not None:
                    raise DaemonUnavailable(log.read_text().strip().rpartition("\n")[2])
            yield socket
        finally:
            daemon.terminate()
            daemon.wait()


def _serves(socket: Path) -> bool:
    with contextlib.suppress(DaemonUnavailable):
        return bool(wait_until_serving(socket, 0.1))
    return False
