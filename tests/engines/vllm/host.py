"""A daemon, and the engines that use it."""

import contextlib
import itertools
import tempfile
from pathlib import Path

from engines.vllm.engine import Engine
from support.daemon import Daemon


class Host(contextlib.ExitStack):
    def __init__(self, dram="256M", flags=()):
        super().__init__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-test-")))
        # The path that vLLM needs on a CPU would have the daemon import torch.
        self.daemon = Daemon(
            self.directory / "ucmd.sock",
            [*["--dram", dram] * bool(dram), *flags],
            env={"PYTHONPATH": ""},
        )
        self.callback(self.daemon.clean_up)
        self.daemon.start()
        self._numbers = itertools.count()

    def launch(self, model, **settings):
        """Returns at once, so that engines can start side by side."""
        log = self.directory / f"engine-{next(self._numbers)}.log"
        engine = Engine(model, self.daemon.socket, log, **settings)
        self.callback(engine.kill)
        return engine

    def start(self, model, **settings):
        return self.launch(model, **settings).wait_until_started()

    def traffic(self, name):
        return self.daemon.stats()["traffic"][name]

    def zero_every_block(self):
        self.daemon.zero_every_block()
