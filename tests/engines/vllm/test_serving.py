"""Two `vllm serve` processes with SmolLM2, turned on as the manual says, and an OpenAI client."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer
from vllm.distributed import kv_events

from benchmarks.vllm.server import MODEL, Server, cached_tokens
from engines.vllm.engine import Reply, agree, distance
from engines.vllm.host import Host
from support import manual
from support.daemon import UCMCTL, eventually
from support.router import Subscriber

ROOT = Path(__file__).parents[3]


def documented_flags(page):
    ((_, _, model, *flags),) = manual.commands(page, "vllm serve")
    assert model in (MODEL, "MODEL")
    return flags


@pytest.fixture(scope="module")
def router():
    with contextlib.closing(Subscriber(kv_events)) as subscriber:
        yield subscriber


@pytest.fixture(scope="module")
def servers(router):
    publishing = documented_flags("docs/routers.md")
    assert documented_flags("README.md") == documented_flags("docs/vllm.md") == publishing[:2]
    publishing[-1] = publishing[-1].replace("tcp://*:5557", router.endpoint)
    blending = documented_flags("docs/beyond.md")
    with Host() as host:
        first = host.enter_context(Server(host.daemon.socket, *publishing))
        second = host.enter_context(Server(host.daemon.socket, *blending, kv_bytes=256 << 20))
        yield host, first.wait_until_started(), second.wait_until_started()


def text(start):
    """300 tokens of English."""
    return AutoTokenizer.from_pretrained(MODEL).encode(
        (ROOT / "LICENSE").read_text()[start:][:3000]
    )[:300]


def ask(host, server, prompt, blocks=2, **options):
    """On return, the prompt is stored."""
    stored = host.traffic("stored_blocks")
    completion = server.complete(prompt, 4, logprobs=5, **options)
    if not cached_tokens(completion):
        eventually(lambda: host.traffic("stored_blocks") >= stored + blocks)
    logprobs = completion.choices[0].logprobs
    top = np.array([sorted(each.values()) for each in logprobs.top_logprobs])
    return Reply(cached_tokens(completion), logprobs.tokens, top)


def test_the_manuals_request_pins_its_prompt_and_a_router_hears_of_it(servers, router):
    host, first, _ = servers
    body = json.loads(manual.snippets("docs/operations.md", "json")[0].splitlines()[0])
    prompt = text(8000)
    ask(host, first, prompt, extra_body={"vllm_xargs": body["vllm_xargs"]})
    assert host.daemon.stats()["pins"]["count"] == 1
    eventually(lambda: tuple(prompt[:256]) in router.prefixes("CPU"))


def test_the_second_server_continues_from_the_first_and_reports_the_hit(servers):
    host, first, second = servers
    names = ["external_prefix_cache_hits", "ucmd_loaded_bytes"]
    before = [second.counter(f"vllm:{name}_total") for name in names]
    loaded = host.traffic("loaded_bytes")
    cold, warm = ask(host, first, text(0)), ask(host, second, text(0))
    assert (cold.cached, warm.cached) == (0, 256)
    assert agree(warm, cold), distance(warm, cold)
    after = [second.counter(f"vllm:{name}_total") for name in names]
    assert np.subtract(after, before).tolist() == [256, host.traffic("loaded_bytes") - loaded]
    assert "ucmd caches llama@hub:" in second.log()


def test_zeroed_blocks_fail_the_comparison(servers):
    host, first, second = servers
    cold = ask(host, first, text(3000))
    host.zero_every_block()
    control = ask(host, second, text(3000))
    assert control.cached == 256
    assert distance(control, cold) > 0.1


@pytest.mark.parametrize(
    ("given", "task"),
    [("chat", "chat"), ("é" * 100, "é" * 32), (7, "7")],
    ids=["word", "long", "number"],
)
def test_the_daemon_learns_the_task_and_which_blocks_were_generated(
    servers, directory, given, task
):
    host, first, _ = servers
    trace = directory / "trace.jsonl"
    command = [*UCMCTL, "trace", trace, "--socket", host.daemon.socket]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as recorder:
        try:
            assert b"Recording" in recorder.stderr.readline()
            body = {
                "vllm_xargs": {"ucmd_task": given},
                "cache_salt": str(len(task)),
                "ignore_eos": True,
            }
            ask(host, first, text(0)[:254], extra_body=body)
        finally:
            recorder.terminate()
    (request,) = map(json.loads, trace.read_text().splitlines())
    assert (request["task"], request["input_length"], request["decoded_blocks"]) == (task, 128, 1)


def test_a_request_names_its_separator_and_is_blended_only_where_that_is_allowed(servers):
    host, first, second = servers
    words = (ROOT / "LICENSE").read_text()[6000:].split()
    passages = [" ".join(words[at : at + 45]) + ".\n###\n" for at in (0, 45, 90)]
    encode = AutoTokenizer.from_pretrained(MODEL).encode
    stored, prompt = (encode("".join(each) + "In short,") for each in (passages, passages[::-1]))
    asking = json.loads(*manual.snippets("docs/beyond.md", "json"))["vllm_xargs"]
    second.complete(stored, extra_body={"vllm_xargs": asking})
    blended = ask(host, second, prompt, extra_body={"vllm_xargs": asking})
    eventually(lambda: second.counter("vllm:ucmd_reused_passage_tokens_total") > 150)
    exact = ask(host, first, prompt, blocks=1, extra_body={"vllm_xargs": asking})
    assert (blended.cached, exact.cached) == (128, 0)
    assert "has not set ucmd's option blend" in first.log()
    assert distance(blended, exact) > 0.01
    assert agree(ask(host, second, prompt), exact)
    whole = {"vllm_xargs": {**asking, "ucmd_blend_recompute": 1}}
    assert agree(ask(host, second, prompt, extra_body=whole), exact)


def test_the_benchmark_of_the_hooks_runs():
    command = [sys.executable, "-m", "benchmarks.vllm.hooks", "--quick"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "| Load of 32 MiB |" in output
