"""The command itself: it runs three processes against a private daemon, and compares them."""

import contextlib
import enum
import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from ucmd.ctl.contents import ask_at_length
from ucmd.ctl.demo.messages import Answer
from ucmd.ctl.demo.process import model_process
from ucmd.ctl.private_daemon import PrivateDaemon
from ucmd.ipc.text import printable
from ucmd.ipc.wire import control

_MIN_TOKENS = 64
_MAX_TOKENS = 1 << 20
_SPARE_BYTES = 64 << 20
_OPEN_SECONDS = 20


class Device(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


def demo(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A model on the Hugging Face Hub, or its folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tokens: Annotated[int, typer.Option(help="The prompt's length.")] = 4096,
    device: Annotated[Device, typer.Option(help="Where the model runs.")] = Device.CPU,
) -> None:
    """Compute a prompt in one process and reuse it in others, across a private daemon's crash."""
    if not _MIN_TOKENS <= tokens <= _MAX_TOKENS:
        raise ValueError(f"--tokens must be from {_MIN_TOKENS} to {_MAX_TOKENS}, not {tokens}")
    if missing := [
        name for name in ("torch", "transformers") if not importlib.util.find_spec(name)
    ]:
        raise ValueError(f"the demo needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    job = model, device.value, tokens
    with contextlib.ExitStack() as stack:
        with _progress("Process 1") as show, model_process(*job, show) as process:
            size = process.ready.cache_bytes * 5 // 4 + _SPARE_BYTES
            show("waiting for a private daemon to start")
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-")))
            flags = "--dram", str(size), "--ssd", f"{directory}:{size}"
            daemon = stack.enter_context(PrivateDaemon(directory, *flags))
            first = process.answer(daemon.socket)
        _print_answer("Process 1", first)
        for who in ("Process 2", "Process 3"):
            if who == "Process 3":
                _crash_and_restart(daemon)
            with _progress(who) as show, model_process(*job, show) as process:
                later = process.answer(daemon.socket)
            _print_answer(who, later)
            print_verdict(first, later)


def _crash_and_restart(daemon: PrivateDaemon) -> None:
    ask_at_length(str(daemon.socket), "flush", "Flushing")
    daemon.kill()
    daemon.start()
    # It serves from DRAM before it has read the drive's index.
    deadline = time.monotonic() + _OPEN_SECONDS
    while True:
        stats = control.ask(daemon.socket, "stats")
        if stats["ssd"]["drives"][0]["state"] != "opening" or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    print(
        f"The daemon was killed with SIGKILL. A new one has {stats['dram']['blocks']:,} blocks "
        f"in DRAM and {stats['ssd']['blocks']:,} on SSD.",
        flush=True,
    )


def print_verdict(first: Answer, second: Answer) -> None:
    """Raises ValueError unless the second process reused the prompt and gave the same answer."""
    if first.token_ids != second.token_ids:
        raise ValueError(f"the outputs differ: tokens {first.token_ids} and {second.token_ids}")
    if not second.loaded_tokens:
        raise ValueError("the outputs agree, but the later process found nothing in the cache")
    speedup = first.first_token_seconds / second.first_token_seconds
    print(f"The outputs agree. With the cache, the first token came {speedup:.1f} times as fast.")


@contextlib.contextmanager
def _progress(who: str) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and elsewhere a line for each step."""
    console = Console(stderr=True, soft_wrap=True)
    show = console.status(who) if console.is_terminal else contextlib.nullcontext()
    with show as status:
        update = status.update if status else console.print
        yield lambda step: update(Text(printable(f"{who}: {step}")))


def _print_answer(who: str, answer: Answer) -> None:
    print(
        f"{who}: first token in {answer.first_token_seconds:.3f} s, "
        f"with {answer.loaded_tokens:,} of {answer.prompt_tokens:,} prompt tokens from the cache\n"
        f"  {printable(answer.text)}",
        flush=True,
    )
