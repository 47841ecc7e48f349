"""A daemon of a command's own, which leaves the host's daemon and its contents alone."""

import contextlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ucmd.backends.memory.segments import NamedSegments
from ucmd.ctl.status import wait_until_serving
from ucmd.ipc.wire.control import DaemonUnavailable


class PrivateDaemon:
    def __init__(self, directory: Path, *flags: str) -> None:
        self.socket, self._log = directory / "ucmd.sock", directory / "log"
        self._arguments = "-P", "-m", "ucmd.daemon", "--socket", str(self.socket), *flags
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "PrivateDaemon":
        # The daemon would outlive a command that died at once, as of a terminal that closed.
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.start()
            undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.discard_arena()

    def start(self) -> None:
        with self._log.open("w") as output:
            self._process = subprocess.Popen([sys.executable, *self._arguments], stderr=output)
        while not self._serves():
            if self._process.poll() is not None:
                raise DaemonUnavailable(self._log.read_text().strip().rpartition("\n")[2])

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def discard_arena(self) -> None:
        NamedSegments(self.socket).reclaim()

    def _serves(self) -> bool:
        with contextlib.suppress(DaemonUnavailable):
            return bool(wait_until_serving(self.socket, 0.1))
        return False


@contextlib.contextmanager
def private_daemon(*flags: str) -> Iterator[Path]:
    """Yields its socket. Its arena is a memfd, so nothing is left behind however it ends."""
    with (
        tempfile.TemporaryDirectory(prefix="ucmd-") as directory,
        PrivateDaemon(Path(directory), "--backing", "memfd", *flags) as daemon,
    ):
        yield daemon.socket
