"""No fault of the daemon fails a request or changes its output."""

import os
import signal
import threading
import time
from unittest import mock

import pytest

from engines.vllm.engine import (
    agree,
    as_reply,
    core_of,
    counters,
    distance,
    finish_saves,
    generate,
    sampling,
    scheduler_of,
)
from engines.vllm.recurrent import cold_replies, unexplained
from support.daemon import eventually, stop_process
from ucmd import KVCache, Transfer

# These run in the engine's process, and step it by hand so that a fault comes at a chosen moment.


def add(llm, name, prompt, **options):
    return llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, sampling(**options))


def run_to_the_end(llm):
    replies = {}
    while llm.llm_engine.has_unfinished_requests():
        outputs = llm.llm_engine.step()
        replies |= {each.request_id: as_reply(each) for each in outputs if each.finished}
    return replies


def loads_in(orders):
    step = orders.kv_connector_metadata
    return getattr(step, "metadata", [step])[-1].loads  # Under a MultiConnector, ucmd is last.


def begin_load_after(llm, prompt, fault):
    """One step, with the fault between the scheduler's lookup and the worker's load."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    core = core_of(llm)
    add(llm, "loading", prompt)
    orders = core.scheduler.schedule()
    assert loads_in(orders)
    fault()
    # Nothing records this step's statistics, so they must wait for the next.
    with mock.patch.object(get_kv_transfer_group(), "get_kv_connector_stats", return_value=None):
        core.scheduler.update_from_output(orders, core.model_executor.execute_model(orders))


def used_blocks(llm):
    pool = scheduler_of(llm).kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


def ask_as_the_daemon_dies(llm, prompt, daemon):
    begin_load_after(llm, prompt, lambda: os.kill(daemon, signal.SIGKILL))
    return run_to_the_end(llm)["loading"]


def look_up(llm, prompt):
    add(llm, "loading", prompt)
    llm.orders = scheduler_of(llm).schedule()
    assert loads_in(llm.orders)


def load_and_answer(llm):
    core = core_of(llm)
    core.scheduler.update_from_output(llm.orders, core.model_executor.execute_model(llm.orders))
    return run_to_the_end(llm)["loading"]


def ask_with_every_load_short(llm, prompt):
    """Returns the reply, and the number of loads."""
    load, loads = KVCache.load, []

    def short(kv, keys, ids, **options):
        loads.append(keys)
        return load(kv, [*keys[:-1], bytes(32)], ids, **options)

    with mock.patch.object(KVCache, "load", short):
        look_up(llm, prompt)
        return load_and_answer(llm), len(loads)


def abort_a_stalled_load(llm, prompt):
    """Returns the blocks in use while the load is stalled, and once it has ended."""
    # A load that only waits for the daemon ends when it is cancelled. A copy under way does not.
    with mock.patch.object(Transfer, "done", return_value=False):
        begin_load_after(llm, prompt, lambda: None)
        llm.llm_engine.abort_request(["loading"])
        for _ in range(3):
            llm.llm_engine.step()
        stalled = used_blocks(llm)
    eventually(lambda: llm.llm_engine.step() or not scheduler_of(llm).has_requests())
    llm.llm_engine.step()
    return stalled, used_blocks(llm)


def reuse_blocks_under_a_stalled_save(llm, prompt, others, daemon, seconds):
    """The daemon grants the save its pages late, but within the client's timeout."""
    options = {"new_tokens": 1, "skip_reading_prefix_cache": True}  # A lookup would wait for it.
    stop_process(daemon)
    waker = threading.Timer(seconds, os.kill, (daemon, signal.SIGCONT))
    add(llm, "saving", prompt, **options)
    llm.llm_engine.step()
    waker.start()
    for number, other in enumerate(others):
        add(llm, str(number), other, **options)
    run_to_the_end(llm)
    waker.join()


def preemptions(pair):
    return pair.second.call(counters)["vllm:num_preemptions"]


def assert_alike(pair, prompts, replies, cold, preempted):
    """test_recurrent_drift.py shows what a preemption does, with or without a connector."""
    for prompt, ours, theirs in zip(prompts, replies, cold, strict=True):
        if not agree(ours, theirs):
            assert preempted, distance(ours, theirs)
            ask_cold = cold_replies(pair.first, prompt, len(ours.tokens))
            assert not unexplained(ours, ask_cold, preempted), distance(ours, theirs)


def wait_for_hits(pair, fresh):
    def hits():
        prompt = fresh(pair.first.block_tokens + 9)
        cold, warm = pair.first.ask(prompt), pair.second.ask(prompt)
        assert agree(warm, cold)
        return warm.cached

    eventually(hits, 60)


@pytest.mark.every_release
def test_a_failed_load_is_recomputed(pair, fresh):
    daemon, prompt = pair.host.daemon, fresh(1100)
    cold = pair.first.ask(prompt)
    failures = pair.second.call(counters)["vllm:ucmd_failed_loads"]
    reply = pair.second.call(ask_as_the_daemon_dies, prompt, daemon.process.pid)
    daemon.process.wait()
    daemon.start()
    assert reply.cached == 0
    assert agree(reply, cold)
    assert pair.second.call(counters)["vllm:ucmd_failed_loads"] == failures + 1
    wait_for_hits(pair, fresh)


def test_a_short_load_is_followed_only_by_one_of_a_shorter_prefix(pair, fresh):
    size = pair.first.block_tokens
    prompt = fresh(2 * size + 9)
    cold = pair.first.ask(prompt)
    pair.second.call(look_up, prompt)
    pair.host.daemon.ctl("purge", "--all")
    pair.first.ask(prompt[: size + 9], skip_reading_prefix_cache=True)
    reply = pair.second.call(load_and_answer)
    assert reply.cached == size
    assert agree(reply, cold)

    prompt = fresh(2 * size + 9)
    cold = pair.first.ask(prompt)
    reply, loads = pair.second.call(ask_with_every_load_short, prompt)
    assert (reply.cached, loads) == (0, 1)
    assert agree(reply, cold)


@pytest.mark.every_release
def test_a_request_aborted_during_its_load_keeps_its_blocks_until_the_load_ends(pair, fresh):
    prompt = fresh(1100)
    cold = pair.first.ask(prompt)
    stalled, after = pair.second.call(abort_a_stalled_load, prompt)
    assert stalled > 0
    assert after == 0  # vLLM asserts, and the call fails, if the end is reported twice.
    assert agree(pair.second.ask(prompt), cold)
    eventually(lambda: pair.host.daemon.dram()["held_bytes"] == 0)


def test_a_save_ends_before_its_blocks_are_reused(pair, fresh):
    size, daemon = pair.first.block_tokens, pair.host.daemon.process.pid

    def saved_in_time(seconds):
        prompt, others = fresh(size + 9), [fresh(size - 1) for _ in range(8)]
        pair.second.call(reuse_blocks_under_a_stalled_save, prompt, others, daemon, seconds)
        pair.second.call(finish_saves)
        warm = pair.first.ask(prompt)
        assert agree(warm, pair.first.ask_cold(prompt))
        return warm.cached

    # On a slow machine, the step itself uses up some of the client's timeout.
    assert any(map(saved_in_time, (0.9, 0.6, 0.3, 0.1, 0.1, 0, 0)))


def test_preempted_requests_save_and_load_the_right_blocks(pair, fresh):
    prompts = [fresh(510) for _ in range(6)]  # Each needs a further block for its third token.
    before = preemptions(pair)
    replies = pair.second.call(generate, prompts, new_tokens=4)
    pair.second.call(finish_saves)
    assert preemptions(pair) > before
    cold = pair.first.call(generate, prompts, salt="cold", new_tokens=4)
    warm = pair.first.call(generate, prompts, new_tokens=4)
    assert all(reply.cached for reply in warm)
    assert all(map(agree, warm, cold))
    assert_alike(pair, prompts, replies, cold, preempted=True)


def test_killing_stopping_and_restarting_the_daemon_under_load_changes_nothing(pair, fresh):
    daemon, size = pair.host.daemon, pair.first.block_tokens
    prefixes = [fresh(3 * size) for _ in range(4)]
    prompts = [prefix + fresh(size + 9) for _ in range(2) for prefix in prefixes]
    cold = pair.first.call(generate, prompts)

    def disturb():
        for number in (signal.SIGKILL, signal.SIGTERM):
            time.sleep(0.5)
            with daemon.stopped():
                time.sleep(1.5)  # Longer than a client waits.
            time.sleep(0.5)
            daemon.end(number)
            daemon.start()

    faults = threading.Thread(target=disturb)
    faults.start()
    try:
        for _ in range(200):
            before = preemptions(pair)
            replies = pair.second.call(generate, prompts)
            assert_alike(pair, prompts, replies, cold, preempted=preemptions(pair) > before)
            if not faults.is_alive():
                break
    finally:
        faults.join()
    assert "lost the ucmd daemon" in pair.second.log()
    wait_for_hits(pair, fresh)
    with daemon.stopped():  # On a slow machine, no lookup may have fallen within the pauses above.
        assert pair.second.ask(fresh(size + 9)).cached == 0
    assert "slow to answer" in pair.second.log()
    wait_for_hits(pair, fresh)
