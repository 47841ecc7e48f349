"""An engine whose weights change neither loads nor publishes KV under those that it had."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
from safetensors.torch import load_file

from engines.vllm.engine import (
    Engine,
    agree,
    connector,
    distance,
    finish_saves,
    reset,
)
from engines.vllm.host import Host
from engines.vllm.models import KINDS, save_model
from engines.vllm.stalls import stalled_saves, step_until_idle, worker_side
from engines.vllm.test_faults import add, begin_load_after, run_to_the_end
from ucmd.engine_shims.common.weights import Reading

# These run in the engine's process, or in a worker's.


def from_files(worker, folder):
    worker.reload_weights(weights_path=str(folder))


def from_tensors(worker, folder):
    worker.reload_weights(iter(load_file(folder / "model.safetensors").items()))


def one_row_in_kernel_format(worker, folder):
    """A change that samples would miss."""
    name = "model.layers.0.self_attn.o_proj.weight"
    weight = worker.get_model().get_parameter(name).clone()
    weight[0, 1:20] += 1
    worker.reload_weights([(name, weight)], is_checkpoint_format=False)


def by_own_code(worker, folder):
    worker.get_model().model.layers[0].input_layernorm.weight.data *= 1.5


def on_the_second_rank(worker, change, folder):
    if worker.rank == 1:
        change(worker, folder)


def of_the_draft(worker, folder):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    weights = iter(load_file(folder / "model.safetensors").items())
    with set_current_vllm_config(worker.vllm_config):
        reload_weights(worker.vllm_config, worker.get_draft_model(), weights, None, True)


def by_own_code_in_the_draft(worker, folder):
    next(worker.get_draft_model().parameters()).data *= 1.5


def update(llm, change, *arguments):
    llm.collective_rpc(change, args=arguments)


def update_under_way(llm, saving, loading, folder, daemon):
    """One request has a queued save and more blocks to come, and another a load under way."""
    with contextlib.ExitStack() as stack:
        begin_load_after(llm, loading, lambda: stack.enter_context(stalled_saves(daemon)))
        add(llm, "saving", saving, new_tokens=6)
        llm.llm_engine.step()
        update(llm, from_files, folder)
    return run_to_the_end(llm)


def ask_during_a_slow_check(llm, saving, loading):
    """As on a GPU, the reading is late. Returns the requests that end before it, and the rest."""
    with mock.patch.object(Reading, "done", return_value=False):
        add(llm, "saving", saving, new_tokens=1)
        add(llm, "loading", loading)
        with mock.patch("ucmd.engine_shims.vllm.naming._STANDSTILL_SECONDS", 600):
            early = [each.request_id for _ in range(5) for each in llm.llm_engine.step()]
        started = len(worker_side()._saves._started)
    return early, started, run_to_the_end(llm)["loading"]


class Fleet(NamedTuple):
    host: Host
    steady: Engine
    changing: Engine
    first: object
    other: object

    def reload(self, engine, folder):
        engine.call(step_until_idle)
        engine.call(update, from_files, folder)
        engine.call(reset)

    def assert_unspoiled(self, prompt):
        reply = self.steady.ask(prompt)
        assert reply.cached == 0
        return reply


@pytest.fixture(scope="module")
def engines():
    with Host() as host:
        first, other = (save_model("full", host.directory / str(n), seed=n) for n in range(2))
        steady, changing = host.launch(first), host.launch(first)
        yield Fleet(host, steady.wait_until_started(), changing.wait_until_started(), first, other)


@pytest.fixture
def fleet(engines, fresh):
    """Both engines share when a test begins, since reloading the first files brings that back."""
    prompt = fresh(140)
    engines.steady.ask(prompt)
    assert engines.changing.ask(prompt).cached == 128
    yield engines
    engines.reload(engines.changing, engines.first)


@pytest.mark.parametrize(
    "change", [from_files, from_tensors, one_row_in_kernel_format, by_own_code]
)
@pytest.mark.parametrize("loads_first", [True, False])
@pytest.mark.every_release
def test_changed_weights_neither_load_nor_publish(fleet, fresh, change, loads_first):
    stored, new = fresh(140), fresh(140)
    old = fleet.steady.ask(stored)
    fleet.changing.call(update, change, fleet.other)
    prompts = [stored, new] if loads_first else [new, stored]
    replies = {tuple(prompt): fleet.changing.ask(prompt) for prompt in prompts}
    assert [reply.cached for reply in replies.values()] == [0, 0]
    assert distance(replies[tuple(stored)], old) > 0.001
    fleet.assert_unspoiled(new)


def test_transfers_and_requests_under_way_end_with_the_weights(fleet, fresh):
    saving, loading = fresh(254), fresh(140)
    fleet.steady.ask(loading)
    daemon = fleet.host.daemon.process.pid
    replies = fleet.changing.call(update_under_way, saving, loading, fleet.other, daemon)
    fleet.changing.call(finish_saves)
    assert replies["loading"].cached == 0
    assert agree(replies["loading"], fleet.changing.ask_cold(loading))
    fleet.assert_unspoiled(saving + replies["saving"].tokens)


def test_nothing_is_saved_on_top_of_vllms_stale_blocks(fleet, fresh):
    head = fresh(128)
    fleet.changing.ask(head + fresh(9))
    fleet.changing.call(update, from_files, fleet.other)
    fleet.changing.ask(fresh(9))
    before = fleet.host.traffic("stored_blocks")
    assert fleet.changing.ask(head + fresh(140)).cached == 128
    assert fleet.host.traffic("stored_blocks") == before
    fleet.changing.ask(fresh(140))
    assert fleet.host.traffic("stored_blocks") == before + 1


@pytest.mark.parametrize("changed", [False, True])
def test_loads_and_saves_are_held_back_until_a_check_ends_but_no_step_is(fleet, fresh, changed):
    saving, loading = fresh(140), fresh(140)
    fleet.steady.ask(loading)
    if changed:
        fleet.changing.call(update, by_own_code, None)
    early, started, loaded = fleet.changing.call(ask_during_a_slow_check, saving, loading)
    fleet.changing.call(finish_saves)
    assert (early, started) == (["saving"], 0)
    assert loaded.cached == fleet.steady.ask(saving).cached == (0 if changed else 128)


@pytest.mark.every_release
def test_engines_that_reload_the_same_weights_share_with_each_other_alone(fleet, fresh):
    before, prompt = fresh(140), fresh(140)
    fleet.steady.ask(before)
    fleet.reload(fleet.changing, fleet.other)
    assert fleet.changing.ask(before).cached == 0
    cold = fleet.changing.ask(prompt)
    fleet.assert_unspoiled(prompt)
    try:
        fleet.reload(fleet.steady, fleet.other)
        warm = fleet.steady.ask(prompt)
        assert warm.cached == 128
        assert agree(warm, cold)
        fleet.steady.call(update, one_row_in_kernel_format, None)
        fleet.steady.call(reset)
        assert fleet.steady.ask(prompt).cached == 0
    finally:
        fleet.reload(fleet.steady, fleet.first)


def test_a_change_on_one_rank_stops_the_others_saves_even_with_fixed_weights(host, fresh):
    """Only the first rank saves MLA's blocks, which depend on the weights of both."""
    model, other = (save_model("mla", host.directory / str(n), seed=n) for n in range(2))
    settings = KINDS["mla"].settings | {"kv_transfer_config": connector(fixed_weights=True)}
    engine = host.start(model, tensor_parallel_size=2, **settings)
    stored = fresh(40)
    engine.ask(stored)
    for change in (by_own_code, from_files):
        assert engine.ask(stored).cached == 32
        before = host.traffic("stored_blocks")
        engine.call(update, on_the_second_rank, change, other)
        engine.ask(fresh(40))
        assert host.traffic("stored_blocks") == before
        assert engine.ask(stored).cached == 0


def test_fixed_weights_keep_their_hits_through_a_reload_but_not_a_change_of_the_draft(host, fresh):
    model, draft, other = (save_model("full", host.directory / str(n), seed=n) for n in range(3))
    speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    transfer = connector(fixed_weights=True)
    engine = host.start(model, speculative_config=speculation, kv_transfer_config=transfer)
    prompt = fresh(140)
    engine.ask(prompt)
    engine.call(reset)
    engine.call(update, from_files, model)  # As after a sleep at level 2.
    assert engine.ask(fresh(9)).cached == 0
    assert engine.ask(prompt).cached == 128
    for change in (of_the_draft, by_own_code_in_the_draft):
        engine.call(reset)
        assert engine.ask(prompt).cached == 128
        engine.call(update, change, other)
        engine.call(reset)
        assert engine.ask(prompt).cached == 0
