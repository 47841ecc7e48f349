"""A model in a process of its own, as the command sees it."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ucmd.ctl.demo.messages import Answer, Failure, Ready


class ModelProcess:
    def __init__(self, pipe: Connection, show: Callable[[str], None]) -> None:
        self._pipe = pipe
        self._show = show
        self.ready: Ready = self._receive()

    def answer(self, socket: Path) -> Answer:
        self._pipe.send(socket)
        answer: Answer = self._receive()
        return answer

    def _receive(self) -> Any:
        try:
            while isinstance(message := self._pipe.recv(), str):
                self._show(message)
        except EOFError:
            raise ChildProcessError("the model's process died; is there enough memory?") from None
        if isinstance(message, Failure):
            raise ValueError(message.problem)
        return message


@contextlib.contextmanager
def model_process(
    model: str, device: str, tokens: int, show: Callable[[str], None]
) -> Iterator[ModelProcess]:
    """Yields once the model is loaded. `show` gets each line of progress."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(theirs, model, device, tokens))
    process.start()
    theirs.close()
    try:
        yield ModelProcess(ours, show)
        process.join()
    finally:
        process.terminate()
        process.join()


def _main(pipe: Connection, model: str, device: str, tokens: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the command, which ends us.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for name in ("HF_HUB_VERBOSITY", "TRANSFORMERS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    pipe.send("importing torch and transformers")
    from ucmd.ctl.demo.inference import answer

    try:
        pipe.send(answer(pipe, model, device, tokens))
    except (OSError, ValueError) as error:
        pipe.send(Failure(str(error)))
