"""A directory's rows. LMDB can crash on a damaged file, so it runs in a process of its own."""

import logging
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from ucmd.backends.store import Row
from ucmd.ipc.text import printable

log = logging.getLogger("ucmd")

_ANSWER_SECONDS = 120
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)


class _Damaged(OSError):
    pass


class Index:
    def __init__(self, path: Path, capacity: int) -> None:
        self._path = path
        self._map_bytes = (1 << 30) + capacity // 8  # Address space only.
        self._start()

    def rows(self) -> Iterator[list[Row]]:
        try:
            self._pipe.send(None)
            yield from iter(self._receive, [])
        except _Damaged as error:
            self._start_afresh(error)

    def save(self, changes: Sequence[Row]) -> None:
        if self._process.poll() is not None:
            self._start()
        try:
            self._pipe.send(changes)
            self._receive()
        except _Damaged as error:
            self._start_afresh(error)
            raise

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        script = Path(__file__).with_name("index_process.py")  # By path, to import nothing of ucmd.
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    script,
                    str(theirs.fileno()),
                    self._path,
                    str(self._map_bytes),
                ],
                pass_fds=[theirs.fileno()],
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _start_afresh(self, error: _Damaged) -> None:
        log.warning("%s is damaged (%s); starting a new one", printable(str(self._path)), error)
        self.close()
        self._path.unlink(missing_ok=True)
        self._start()

    def _receive(self) -> Any:
        if not self._pipe.poll(_ANSWER_SECONDS):
            self._process.kill()
            raise OSError("its index does not answer")
        try:
            kind, answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            if -self._process.wait() in _CRASHES:
                raise _Damaged("LMDB crashed on it") from None
            raise OSError("the process of its index died") from None
        if kind != "done":
            self._process.wait()
            raise _Damaged(answer) if kind == "damaged" else OSError(answer)
        return answer
