"""`ucmctl simulate` of a recorded trace, against what the daemon really hit."""

import json
import random
import signal
import subprocess

import pytest

from engines.vllm.engine import connector, reset
from engines.vllm.host import Host
from engines.vllm.models import KINDS, save_model, tokens
from support.daemon import UCMCTL, eventually

REQUESTS = 120


def conversations(seed):
    """Turns that add to an earlier prompt, which begins with one of a few system prompts."""
    choose, prompts = random.Random(seed), []
    for number in range(REQUESTS):
        fitting = [each for each in prompts[-24:] if len(each) < 900]
        if fitting and choose.random() < 0.7:
            head = choose.choice(fitting)
        else:
            head = tokens(200, choose.randrange(3))
        prompts.append(head + tokens(choose.randint(60, 260), 1000 * seed + 10 + number))
    return prompts


def simulated(trace, *flags):
    command = [*UCMCTL, "simulate", trace, "--policy", "adaptive", "--json", *flags]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [row["hit_ratio"] for row in rows]


@pytest.mark.parametrize(
    ("kind", "sizes"), [("full", ("3M", "6M", "12M")), ("sliding-window", ("4M", "8M", "16M"))]
)
def test_a_trace_predicts_its_run_within_two_points(kind, sizes):
    with Host(None) as host:
        model, trace, daemon = host.directory / "model", host.directory / "trace", host.daemon
        pool = KINDS[kind].small_pool
        settings = {"kv_transfer_config": connector(fixed_weights=True)}
        engine = host.start(save_model(kind, model), num_gpu_blocks_override=pool, **settings)
        live, predicted = [], []
        for size in sizes:
            daemon.end()
            daemon.start("--dram", size)
            eventually(lambda: len(daemon.stats()["clients"]) == 2)
            engine.call(reset)
            command = [*UCMCTL, "trace", trace, "--force", "--socket", daemon.socket]
            with subprocess.Popen(command, stderr=subprocess.PIPE) as recording:
                recording.stderr.readline()
                for prompt in conversations(1):
                    engine.ask(prompt)
                recording.send_signal(signal.SIGINT)
            live.append(host.traffic("hit_blocks") / host.traffic("requested_blocks"))
            predicted += simulated(trace, "--capacity", size)
        print(kind, "live", live, "simulated", predicted)
        assert live[0] + 0.1 < live[-1]
        assert predicted == pytest.approx(live, abs=0.02)
        # What an engine's own cache has depends a little on what it could load.
        from_the_last = simulated(trace, "--capacity", ",".join(sizes))
        assert from_the_last == pytest.approx(live, abs=0.04)
        if kind == "full":  # The engine's own cache can be modelled, too.
            own = "--engine-cache", str(pool - 1)
            assert simulated(trace, "--capacity", ",".join(sizes), *own) == pytest.approx(
                live, abs=0.02
            )
