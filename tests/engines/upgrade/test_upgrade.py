"""What the last release's daemon and shims stored still hits, and now at other sizes too.

`make test-upgrade` runs each test in its engine's environment.
"""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from support.daemon import eventually, run

RELEASED = Path(__file__).parents[3] / "build/released"


def store_with_the_release(engine, model, drive, prompt):
    path = [os.environ["PYTHONPATH"], RELEASED / "site", RELEASED / "source/tests"]
    command = sys.executable, Path(__file__).with_name("store.py"), engine, model, drive
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    time.sleep(1)  # A process's start is known only to the second.
    stored = run([*command, json.dumps(prompt)], env=env, cwd=drive)
    assert stored.returncode == 0, stored.stderr


@pytest.mark.parametrize("kind", ["full", "sliding-window"])
def test_vllm(directory, drive, kind):
    from engines.vllm.engine import agree
    from engines.vllm.host import Host
    from engines.vllm.models import save_model, tokens

    model, prompt = save_model(kind, directory / "model"), tokens(3 * 128 + 9, 0)
    store_with_the_release("vllm", model, drive, prompt)
    with Host(flags=["--ssd", f"{drive}:64M"]) as host:
        eventually(lambda: host.daemon.ssd()["blocks"] > 0)
        other = host.start(model)  # The old blocks then have to join its family.
        other.ask(tokens(200, 1))
        for engine in (host.start(model, tensor_parallel_size=2), other):
            warm = engine.ask(prompt)
            assert warm.cached == 3 * 128
            assert agree(warm, engine.ask_cold(prompt))


def test_sglang(directory, drive, start_daemon, cleanups):
    from engines.sglang.models import prompt, save_model
    from engines.sglang.server import Server

    model = save_model(directory / "model")
    store_with_the_release("sglang", model, drive, prompt(200))
    daemon = start_daemon("--ssd", f"{drive}:64M")
    for ranks in (1, 2):
        flags = "--max-total-tokens", 4096, "--tp-size", ranks
        env = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * ranks)}
        server = Server(daemon, model, directory / f"{ranks}.log", *flags, env=env)
        cleanups.callback(server.kill)
        server.wait_until_serving()
        warm = server.generate(prompt(200))
        assert warm.cached == 192
        assert warm.distance(server.generate(prompt(200), cache_salt="cold")) < 1e-4
