"""Types the manual's commands into bash, with sizes and places that suit a test."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from support.daemon import eventually, run
from support.stores import free_port, listens
from ucmd.ipc.wire import control


class Terminal(contextlib.ExitStack):
    """`socket` is the daemon that commands talk to. A command that starts one replaces it."""

    def __init__(self, directory, socket=None, **replacements):
        super().__init__()
        self.directory, self.socket = directory, socket
        self.env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.replacements = {
            r"\b\d+[GT]\b": "64M",
            "/mnt/|/tmp/(?!ucmd-)": f"{directory}/",
            **replacements,
        }

    def adapt(self, text):
        """In one pass, so that nothing is replaced twice."""
        choices = "|".join(f"({pattern})" for pattern in self.replacements)
        values = list(self.replacements.values())
        return re.sub(choices, lambda found: str(values[found.lastindex - 1]), text)

    def type(self, command):
        """Returns its output. A server is left running once it answers."""
        command = self.adapt(command).removesuffix("&")
        if command.startswith("ucmd "):
            self.socket = self.directory / f"{time.monotonic_ns()}.sock"
            return self._serve(command, self._daemon_answers)
        if command.startswith("ucmctl proxy "):
            self.replacements["localhost:8080"] = f"127.0.0.1:{(port := free_port())}"
            return self._serve(f"{command} --port {port}", lambda: listens(port))
        done = run(["bash", "-ec", command], **self._options(), stdin=subprocess.DEVNULL)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _options(self):
        # With no socket of its own, ucmctl would find the developer's daemon.
        socket = str(self.socket or self.directory / "none.sock")
        return {"cwd": self.directory, "env": {**self.env, "UCM_SOCKET": socket}}

    def _daemon_answers(self):
        with contextlib.suppress(control.DaemonUnavailable):
            return control.ask(self.socket, "ping")

    def _serve(self, command, answers):
        server = subprocess.Popen(["bash", "-c", f"exec {command}"], **self._options())
        self.enter_context(server)
        self.callback(server.terminate)
        eventually(lambda: server.poll() is not None or answers(), 60)
        assert server.poll() is None, command
        return ""
