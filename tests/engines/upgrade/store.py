"""Has an engine store a prompt on a drive. It runs with the release's package and test helpers.

Usage: python store.py ENGINE MODEL DRIVE PROMPT
"""

import contextlib
import json
import sys
from pathlib import Path

import ucmd
from support.daemon import Daemon, eventually


def main(engine, model, drive, prompt):
    assert "released" in Path(ucmd.__file__).parts
    daemon = Daemon(
        Path(drive, "../old.sock").resolve(), ["--dram", "64M", "--ssd", f"{drive}:64M"]
    )
    log, tokens = daemon.socket.with_name("old-engine.log"), json.loads(prompt)
    with contextlib.ExitStack() as stack:
        stack.callback(daemon.clean_up)
        daemon.start()
        if engine == "vllm":
            from engines.vllm.engine import Engine

            stack.callback((it := Engine(model, daemon.socket, log, tensor_parallel_size=2)).kill)
            it.wait_until_started().ask(tokens)
        else:
            from engines.sglang.server import Server

            stack.callback((it := Server(daemon, model, log, "--max-total-tokens", 4096)).kill)
            it.wait_until_serving()
            it.generate(tokens)
        eventually(lambda: daemon.dram()["blocks"] > 0)
        daemon.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
