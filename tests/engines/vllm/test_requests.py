"""The daemon hears of each of vLLM's requests once and whole, and is offered what it will take."""

import contextlib
import json
import signal
import subprocess
from unittest import mock

import pytest

from engines.vllm.engine import agree, counters, finish_saves, generate
from engines.vllm.stalls import step_until_idle
from engines.vllm.test_faults import add, begin_load_after, run_to_the_end
from support.daemon import UCMCTL
from ucmd import Request, Transfer

pytestmark = pytest.mark.parametrize("pair", ["full"], indirect=True)


@contextlib.contextmanager
def recording(host):
    """Yields a list, which has the lines of `ucmctl trace` afterwards."""
    command, lines = [*UCMCTL, "trace", "--socket", host.daemon.socket], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"Recording" in process.stderr.readline()
            yield lines
            host.daemon.stats()  # Once it is answered, so are the ends of the requests.
        finally:
            process.send_signal(signal.SIGINT)
        lines += map(json.loads, process.communicate(timeout=30)[0].splitlines())


def abort_after(llm, prompt, steps):
    add(llm, "aborted", prompt, new_tokens=100)
    for _ in range(steps):
        llm.llm_engine.step()
    llm.llm_engine.abort_request(["aborted"])


def ask_admitting(llm, prompt, blocks):
    match = Request.match

    def admitting(request, *arguments, **options):
        answer = match(request, *arguments, **options)
        request.admitted = blocks
        return answer

    with mock.patch.object(Request, "match", admitting):
        generate(llm, [prompt], new_tokens=4)


def waits_for_a_stalled_load(llm, prompt, other):
    """Returns the waits with nothing else to do, those beside another request, and the reply."""
    wait, waits = Transfer.wait, []

    def counting(transfer, timeout=None):
        waits.append(timeout)
        return wait(transfer, timeout)

    with (
        mock.patch.object(Transfer, "done", return_value=False),
        mock.patch.object(Transfer, "wait", counting),
    ):
        begin_load_after(llm, prompt, lambda: None)
        alone = waits.copy()
        add(llm, "other", other, new_tokens=4)
        waits.clear()
        for _ in range(4):
            llm.llm_engine.step()
    return alone, waits, run_to_the_end(llm)["loading"]


def offered(engine):
    engine.call(step_until_idle)
    totals = engine.call(counters)
    return totals["vllm:ucmd_saved_blocks"] + totals["vllm:ucmd_unsaved_blocks"]


def test_a_prompt_is_whole_even_if_vllm_serves_its_head_or_all_of_it(pair, fresh):
    head, host = fresh(1024), pair.host
    prompts = [head + fresh(140), head + fresh(140), head + fresh(9)]
    names = ("lookups", "engine_blocks", "stored_blocks")
    before = [*map(host.traffic, names), offered(pair.first)]
    with recording(host) as lines:
        pair.first.ask(prompts[0], new_tokens=3)
        pair.first.ask(prompts[1])
        pair.first.call(abort_after, prompts[2], 4)
    assert [line["hash_ids"] for line in lines] == [[*range(9)], [*range(8), 9], [*range(8)]]
    assert [line["output_length"] for line in lines] == [3, 2, 4]
    after = [*map(host.traffic, names), offered(pair.first)]
    assert [new - old for new, old in zip(after, before, strict=True)] == [3, 16, 10, 10]


def test_a_preempted_request_is_not_a_new_one(pair, fresh):
    prompts = [fresh(510) for _ in range(6)]  # Each needs a further block for its third token.
    before = pair.host.traffic("lookups"), pair.second.call(counters)["vllm:num_preemptions"]
    with recording(pair.host) as lines:
        pair.second.call(generate, prompts, new_tokens=4)
        pair.second.call(finish_saves)
    assert pair.second.call(counters)["vllm:num_preemptions"] > before[1]
    assert pair.host.traffic("lookups") == before[0] + 6
    assert [(line["input_length"], line["output_length"]) for line in lines] == [(384, 4)] * 6


def test_nothing_past_what_is_admitted_is_offered(pair, fresh):
    prompt, before = fresh(510), offered(pair.first)
    pair.first.call(ask_admitting, prompt, 2)
    assert offered(pair.first) == before + 2
    assert pair.second.ask(prompt).cached == 256


def test_an_engine_waits_for_a_load_only_when_it_has_nothing_else_to_do(pair, fresh):
    cold = pair.first.ask(prompt := fresh(1100))
    pair.second.call(step_until_idle)
    alone, beside, reply = pair.second.call(waits_for_a_stalled_load, prompt, fresh(9))
    assert alone == [pytest.approx(0.003)]
    assert beside == []
    assert reply.cached > 0
    assert agree(reply, cold)
