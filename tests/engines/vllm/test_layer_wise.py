"""The option `layer_wise`."""

import os
import signal

import pytest

from engines.vllm.engine import (
    TOLERANCE,
    EngineError,
    agree,
    connector,
    counters,
    finish_saves,
    generate,
    reset,
)
from engines.vllm.host import Host
from engines.vllm.models import save_model
from engines.vllm.test_faults import add, run_to_the_end
from support.daemon import eventually

LAYERS = 6
LAYER_WISE = {"kv_transfer_config": connector(fixed_weights=True, layer_wise=True)}


@pytest.fixture(scope="module")
def running():
    with Host() as host:
        model = save_model("full", host.directory / "model", num_hidden_layers=LAYERS)
        ordinary = host.launch(model, kv_transfer_config=connector(fixed_weights=True))
        engine = host.start(model, async_scheduling=True, **LAYER_WISE)
        engine.ask([5] * 9)  # It learns which layers wait.
        yield host, engine, ordinary.wait_until_started()


def count(engine, name):
    return engine.call(counters)[f"vllm:ucmd_{name}"]


# These run in the engine's process.


def record_waits(llm, prompt):
    from ucmd import Transfer

    waits, wait_layer = [], Transfer.wait_layer
    Transfer.wait_layer = lambda self, index: waits.append(index) or wait_layer(self, index)
    try:
        return waits, *generate(llm, [prompt], new_tokens=4)
    finally:
        Transfer.wait_layer = wait_layer


def kill_at(method, daemon):
    """Kills the daemon just before the connector's next call of this method of a load."""
    import psutil

    from ucmd import KVCache, Transfer

    owner = KVCache if method == "load" else Transfer
    usual = getattr(owner, method)

    def kill_first(*arguments, **options):
        setattr(owner, method, usual)
        os.kill(daemon, signal.SIGKILL)
        eventually(lambda: psutil.Process(daemon).status() == psutil.STATUS_ZOMBIE)
        return usual(*arguments, **options)

    setattr(owner, method, kill_first)


def generate_with_a_kill(llm, prompts, method, daemon):
    kill_at(method, daemon)
    return generate(llm, prompts, new_tokens=4)


def abort_during_a_failing_load(llm, prompt, daemon):
    kill_at("load", daemon)
    add(llm, "aborted", prompt)
    llm.llm_engine.step()
    llm.llm_engine.abort_request(["aborted"])
    add(llm, "other", [7] * 9)
    run_to_the_end(llm)


def test_each_layer_waits_for_itself_and_the_output_is_the_ordinary_one(running, fresh):
    host, engine, ordinary = running
    size = engine.block_tokens
    prompt = fresh(3 * size + 9)
    ordinary.ask(prompt)
    ordinary.call(reset)
    expected, loads = ordinary.ask(prompt, new_tokens=4), count(engine, "layer_wise_loads")
    waits, warm = engine.call(record_waits, prompt)
    assert waits == [*range(LAYERS + 1), LAYERS]
    assert (warm.cached, count(engine, "layer_wise_loads")) == (3 * size, loads + 1)
    assert agree(warm, expected, 0)

    engine.call(reset)
    host.zero_every_block()
    assert not agree(engine.ask(prompt, new_tokens=4), expected, 100 * TOLERANCE)
    engine.call(reset)


def test_a_batch_of_hits_saves_what_it_adds(running, fresh):
    _, engine, ordinary = running
    size = engine.block_tokens
    prompts = [fresh(2 * size + 9) for _ in range(4)]
    for prompt in prompts:
        ordinary.ask(prompt[: size + 1])
    loads = count(engine, "layer_wise_loads")
    replies = engine.call(generate, prompts, new_tokens=1)
    engine.ask([5] * 9)
    engine.call(finish_saves)
    assert count(engine, "layer_wise_loads") == loads + 4
    ordinary.call(reset)
    for prompt, reply in zip(prompts, replies, strict=True):
        warm = ordinary.ask(prompt, new_tokens=1)
        assert (reply.cached, warm.cached) == (size, 2 * size)
        assert agree(warm, reply)
        assert agree(reply, ordinary.ask_cold(prompt, new_tokens=1))


def test_a_hit_over_the_limit_loads_as_ever(fresh):
    with Host(dram="2M") as host:
        engine = host.start(save_model("full", host.directory / "model"), **LAYER_WISE)
        cold = engine.ask(prompt := fresh(4 * engine.block_tokens + 9))
        engine.call(reset)
        warm = engine.ask(prompt)
        assert (warm.cached, count(engine, "layer_wise_loads")) == (len(prompt) - 9, 0)
        assert agree(warm, cold)


@pytest.mark.parametrize(("method", "failures"), [("wait_layer", 0), ("load", 1), ("abort", 1)])
def test_a_killed_daemon_changes_no_output(running, fresh, method, failures):
    host, engine, ordinary = running
    size, daemon = engine.block_tokens, host.daemon.process.pid
    prompt = fresh(3 * size + 9)
    prompts = [prompt, prompt[: 3 * size] + fresh(size + 9)]  # The second hits in vLLM's cache.
    cold = [ordinary.ask_cold(each, new_tokens=4) for each in prompts]
    ordinary.ask(prompt)
    failed = count(engine, "failed_loads")
    if method == "abort":
        engine.call(abort_during_a_failing_load, prompt, daemon)
        replies = engine.call(generate, prompts, new_tokens=4)
    else:
        replies = engine.call(generate_with_a_kill, prompts, method, daemon)
    assert count(engine, "failed_loads") == failed + failures
    assert all(map(agree, replies, cold))

    host.daemon.process.wait()
    host.daemon.start()
    eventually(lambda: len(host.daemon.stats()["clients"]) == 4, 30)
    engine.ask(prompts[1])
    ordinary.call(reset)
    assert agree(ordinary.ask(prompts[1], new_tokens=4), cold[1])


def test_two_ranks_load_what_one_stored(running, fresh):
    host, _, ordinary = running
    engine = host.start(host.directory / "model", tensor_parallel_size=2, **LAYER_WISE)
    for loads in (2, 4):  # Before and after it has learnt which layers wait.
        cold = ordinary.ask(prompt := fresh(2 * engine.block_tokens + 9))
        assert agree(engine.ask(prompt), cold)
        assert count(engine, "layer_wise_loads") == loads
    engine.kill()


def test_a_model_with_windows_is_refused(host):
    model = save_model("sliding-window", host.directory / "model")
    with pytest.raises(EngineError, match="layer_wise for a model with windows"):
        host.start(model, **LAYER_WISE)
