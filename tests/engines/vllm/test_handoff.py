"""The connector's half of the hand-off, with the test in the proxy's place."""

import os
import signal
import threading
import time

import pytest

from engines.vllm.engine import agree, as_reply, counters, sampling, scheduler_of
from engines.vllm.test_faults import add, run_to_the_end
from support.daemon import eventually, stop_process
from support.engine import Engine as OtherEngine
from support.engine import prompt as other_keys

ONE_KIND = pytest.mark.parametrize("pair", ["full"], indirect=True)
HOLD_SECONDS = WAIT_SECONDS = 5  # The defaults.


def with_params(params):
    return {"extra_args": {"kv_transfer_params": params}}


# These run in the engine's process.


def prefill(llm, prompt, **options):
    options = sampling(1, **options, **with_params({"do_remote_decode": True}))
    (output,) = llm.generate({"prompt_token_ids": prompt}, options, use_tqdm=False)
    return output.kv_transfer_params


def prefill_with_a_slow_daemon(llm, prompt, daemon):
    """The daemon grants the save its pages late, but within the client's timeout."""
    waker = threading.Timer(0.7, os.kill, (daemon, signal.SIGCONT))
    stop_process(daemon)
    waker.start()
    params = prefill(llm, prompt, skip_reading_prefix_cache=True)  # A lookup would wait for it.
    waker.join()
    return params


def queue_behind_a_full_batch(llm, prompt, params, seconds):
    for number in range(8):
        add(llm, str(number), [5] * 9, new_tokens=240)
    add(llm, "decode", prompt, **with_params(params))
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        llm.llm_engine.step()
        time.sleep(seconds / 100)
    return len(scheduler_of(llm).running)


def let_it_through(llm):
    llm.llm_engine.abort_request([str(number) for number in range(8)])
    return run_to_the_end(llm)["decode"]


def race(llm, prompt, params, other):
    """Returns each request's seconds and reply, in the order in which they end."""
    started, ends = time.monotonic(), {}
    add(llm, "waiting", prompt, **with_params(params))
    add(llm, "other", other)
    while llm.llm_engine.has_unfinished_requests():
        for output in llm.llm_engine.step():
            if output.finished:
                ends[output.request_id] = time.monotonic() - started, as_reply(output)
        time.sleep(0.001)
    return ends


def flood(host):
    """Leaves nothing in the cache but what is held."""
    # One block is the source of all, so that this ends well before a hold does.
    other = OtherEngine(host.daemon.socket, blocks=1, block_bytes=1 << 20)
    with other.client:
        keys, held = other_keys(int.from_bytes(os.urandom(3)), 256), []
        for start in range(0, len(keys), 16):
            other.kv.store(keys[start : start + 16], [0] * 16).wait()
            held.append(other.kv.match(keys).hold)
        for hold in held:
            other.kv.release(hold)
        other.peek(keys)  # Once it is answered, so are the releases.


def count(engine, name):
    return engine.call(counters)[f"vllm:{name}"]


def holds(host):
    return host.daemon.dram()["holds"]


def test_the_blocks_are_held_until_the_decoder_has_loaded_them(pair, fresh):
    size = pair.first.block_tokens
    prompt, control = fresh(2 * size + 9), fresh(size + 9)
    eventually(lambda: holds(pair.host) == 0)
    pair.first.ask(control)
    params = pair.first.call(prefill, prompt)
    flood(pair.host)
    before = count(pair.second, "external_prefix_cache_hits")
    reply = pair.second.ask(prompt, **with_params(params))
    assert holds(pair.host) == 0
    assert count(pair.second, "external_prefix_cache_hits") == before + 2 * size
    assert pair.second.ask(control).cached == 0
    assert agree(reply, pair.first.ask_cold(prompt))


@ONE_KIND
def test_the_prefill_engine_answers_only_after_the_commit(pair, fresh):
    daemon = pair.host.daemon.process.pid
    # On a slow machine, the first try may use up the client's timeout.
    tries = (pair.first.call(prefill_with_a_slow_daemon, fresh(300), daemon) for _ in range(3))
    assert next(filter(None, tries))["ucmd"].split(":")[1] == "2"


@ONE_KIND
def test_a_request_that_waits_in_the_decoders_queue_keeps_its_hold(pair, fresh):
    prompt = fresh(300)
    params = pair.first.call(prefill, prompt)
    before = count(pair.second, "external_prefix_cache_hits")
    assert pair.second.call(queue_behind_a_full_batch, prompt, params, HOLD_SECONDS + 1) == 8
    flood(pair.host)
    pair.second.call(let_it_through)
    assert count(pair.second, "external_prefix_cache_hits") == before + 256


@ONE_KIND
def test_blocks_that_never_come_delay_only_their_request_and_are_recomputed(pair, fresh):
    prompt = fresh(300)
    params = pair.first.call(prefill, prompt)
    pair.host.daemon.end()
    pair.host.daemon.start()
    eventually(lambda: len(pair.host.daemon.stats()["clients"]) == 4, 60)
    before = count(pair.second, "ucmd_short_handoffs")
    ends = pair.second.call(race, prompt, params, fresh(20))
    assert list(ends) == ["other", "waiting"]
    assert ends["waiting"][0] >= WAIT_SECONDS
    assert agree(ends["waiting"][1], pair.first.ask_cold(prompt))
    assert count(pair.second, "ucmd_short_handoffs") == before + 1
    assert "need one daemon, or a --store in common" in pair.second.log()


@ONE_KIND
def test_a_ticket_that_does_not_fit_is_not_waited_for(pair, fresh):
    assert pair.first.call(prefill, fresh(100)) is None  # It has no whole block.
    ticket = pair.first.call(prefill, fresh(300))["ucmd"]
    namespace, blocks, key, hold = ticket.split(":")
    before = count(pair.second, "ucmd_short_handoffs")
    for bad in (
        ticket,  # It is another prompt's.
        f"another:{blocks}:{key}:{hold}",
        f"{namespace}:999:{key}:{hold}",
        f"{namespace}:-1:{key}:{hold}",
        f"{namespace}:{blocks}:{key}:{1 << 70}",
        "a:b:c:d",
        [1],
    ):
        assert pair.second.ask(fresh(300), **with_params({"ucmd": bad})).cached == 0
    assert count(pair.second, "ucmd_short_handoffs") == before
    assert "whose model or settings differ" in pair.second.log()
