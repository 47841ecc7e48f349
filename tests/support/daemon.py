"""A real daemon in a process of its own."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from ucmd.backends.memory.segments import NamedSegments
from ucmd.ipc.wire import control

UCMD = [sys.executable, "-m", "ucmd.daemon"]
UCMCTL = [sys.executable, "-m", "ucmd.ctl"]


def eventually(condition, seconds=10.0):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def run(command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=280, **options
    )


def on_a_terminal(command, typed):
    """Returns its exit status, and what it has shown."""
    ours, theirs = os.openpty()
    os.write(ours, typed.encode())
    with subprocess.Popen(
        list(map(str, command)), stdin=theirs, stdout=theirs, stderr=theirs
    ) as it:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                shown += more
    return it.returncode, shown.decode()


def stop_process(pid):
    """Sends SIGSTOP, and waits until every thread has stopped."""
    os.kill(pid, signal.SIGSTOP)
    threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
    eventually(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


class Daemon:
    def __init__(self, socket, flags, prefix=(), env=None):
        self.socket = Path(socket)
        self._command = [*prefix, *UCMD, "--socket", str(socket), *map(str, flags)]
        self._env = env and {**os.environ, **env}
        self._log = self.socket.with_suffix(".log")
        self.process = None

    def start(self, *more_flags):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, *more_flags], stderr=log, env=self._env
            )
        eventually(self._serving, 120)
        return self

    def _serving(self):
        assert self.process.poll() is None, self.log()
        with contextlib.suppress(control.DaemonUnavailable):
            return control.ask(self.socket, "ping")

    def stats(self):
        return control.ask(self.socket, "stats")

    def dram(self):
        return self.stats()["dram"]

    def ssd(self):
        return self.stats()["ssd"]

    def flush(self):
        with control.connect([self.socket], 60) as connection:
            reply = control.call(connection, "flush")
            while "unwritten_bytes" in reply:
                reply = control.receive(connection)
        assert "error" not in reply, reply
        return reply["ssd"]

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def segments(self):
        """Its files in /dev/shm, whether it is alive or not."""
        stem = NamedSegments(self.socket).lock_prefix
        return sorted(stem.parent.glob(stem.name.replace("lock-", "*")))

    def zero_every_block(self):
        """For controls: a comparison that passes on these blocks proves nothing."""
        for arena in (path for path in self.segments() if "-arena" in path.name):
            with open(arena, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                for _ in range(len(memory) >> 20):
                    memory.write(bytes(1 << 20))

    def crash_and_restart(self):
        self.end(signal.SIGKILL)
        return self.start()

    def log(self):
        return self._log.read_text()

    def ctl(self, *arguments):
        return run([*UCMCTL, *arguments], env={**os.environ, "UCM_SOCKET": str(self.socket)})

    @contextlib.contextmanager
    def stopped(self):
        stop_process(self.process.pid)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def end(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(30)

    def clean_up(self):
        if self.process and self.process.poll() is None:
            assert self.end() == 0, self.log()
        NamedSegments(self.socket).reclaim()
        assert "Traceback" not in self.log(), self.log()
