"""The daemon's end of one worker's socket. ucmd/worker/__main__.py has the other."""

import itertools
import logging
import select
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import msgpack

from ucmd.daemon.child import Child
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control

log = logging.getLogger("ucmd")

_READ_BYTES = 64 << 10
_TICK_SECONDS = 0.05
_LONGEST_TICK_SECONDS = 0.5  # A longer one means that the daemon itself was stopped.


class Refused(OSError):
    """The backend has answered with an error, and its worker goes on."""


@dataclass
class _Pending:
    kind: str
    heard_at: float
    on_answer: Callable[[control.Message], None]


class Jobs:
    """Sends jobs, hands on their answers, and times the silences. Any fault kills the worker."""

    def __init__(self, child: Child, on_tick: Callable[["Jobs"], None]) -> None:
        self.child = child
        self._on_tick = on_tick
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._heard_at: dict[str, float] = {}  # By kind.
        self._clock = 0.0
        self._sending = threading.Lock()
        self._receiver = threading.Thread(target=self._receive, name="ucmd-answers", daemon=True)
        self._ended = False
        self._receiver.start()

    def send(
        self,
        kind: str,
        arguments: control.Message,
        on_answer: Callable[[control.Message], None],
        descriptors: Sequence[int] = (),
    ) -> None:
        """An answer has `progress`, or else is the last, with `result` or `error` or both."""
        with self._sending:
            if self._ended:
                raise OSError(self.child.failure)
            number = next(self._ids)
            self._pending[number] = _Pending(kind, self._clock, on_answer)
            try:
                message = {"id": number, "kind": kind, "arguments": arguments}
                control.send(self.child.connection, message, descriptors)
            except OSError:
                pass  # The worker has gone, and the receiver finds out why.

    def call(
        self,
        kind: str,
        on_progress: Callable[[Any], None] = lambda progress: None,
        descriptors: Sequence[int] = (),
        **arguments: object,
    ) -> Any:
        done: Future[control.Message] = Future()

        def on_answer(answer: control.Message) -> None:
            on_progress(answer["progress"]) if "progress" in answer else done.set_result(answer)

        self.send(kind, arguments, on_answer, descriptors)
        if "error" in (answer := done.result()):
            raise (OSError if "lost" in answer else Refused)(answer["error"])
        return answer["result"]

    def silence(self, *kinds: str) -> float:
        """How long jobs of these kinds, or of any, have waited with no answer to any of them."""
        waiting = [
            p.heard_at for p in self._pending.copy().values() if not kinds or p.kind in kinds
        ]
        heard = [at for kind, at in self._heard_at.items() if not kinds or kind in kinds]
        return self._clock - max([min(waiting), *heard]) if waiting else 0.0

    def longest_wait(self) -> float:
        return self._clock - min(
            (p.heard_at for p in self._pending.copy().values()), default=self._clock
        )

    def has_ended(self, seconds: float | None) -> bool:
        """Waits that long for the worker's socket to close."""
        self._receiver.join(seconds)
        return self._ended

    def _receive(self) -> None:
        poll = select.poll()
        poll.register(self.child.connection, select.POLLIN)
        ticked = time.monotonic()
        # Fed as bytes come, for a worker can stop in mid-answer. A batch of namespaces' rows can
        # pass the default limit.
        answers = msgpack.Unpacker(max_buffer_size=0)
        try:
            while True:
                if poll.poll(1000 * _TICK_SECONDS):
                    if not (data := self.child.connection.recv(_READ_BYTES)):
                        break
                    answers.feed(data)
                    for answer in answers:
                        self._take(answer)
                if (elapsed := time.monotonic() - ticked) >= _TICK_SECONDS:
                    ticked += elapsed
                    self._clock += min(elapsed, _LONGEST_TICK_SECONDS)
                    self._on_tick(self)
        except OSError:
            pass
        except Exception as error:  # Whoever waits for an answer must still be told.
            self.child.kill(f"its answer could not be used: {error!r}")
        self.child.kill("its worker has exited")
        with self._sending:
            self._ended = True
        for pending in self._pending.values():
            pending.on_answer({"error": self.child.failure, "lost": True})

    def _take(self, answer: control.Message) -> None:
        if "log" in answer:
            log.log(answer["level"], "%s", printable(answer["log"]))
        elif "fatal" in answer:
            self.child.kill(answer["fatal"])
        else:
            number = answer["id"]
            pending = self._pending[number] if "progress" in answer else self._pending.pop(number)
            pending.heard_at = self._heard_at[pending.kind] = self._clock
            pending.on_answer(answer)
