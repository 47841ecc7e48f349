"""ucmd as a child of `MultiConnector`, whose failure policy is vLLM's default: to fail."""

import json

import pytest

from engines.vllm.engine import (
    TOLERANCE,
    agree,
    as_reply,
    connector,
    counters,
    finish_saves,
    reset,
    sampling,
)
from engines.vllm.host import Host
from engines.vllm.models import save_model
from engines.vllm.stalls import step_until_idle
from engines.vllm.test_faults import ask_with_every_load_short
from support import manual
from support.network import linked_hosts

pytestmark = pytest.mark.every_release

SIZE = 32
FAILING = {
    "kv_connector": "FailingConnector",
    "kv_connector_module_path": "engines.vllm.sibling",
    "kv_role": "kv_both",
}


def beside(sibling):
    children = {"connectors": [sibling, connector(fixed_weights=True)]}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": children,
    }


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        save_model("full", host.directory / "model")
        yield host


@pytest.fixture(scope="module")
def engine(host):
    return host.start(host.directory / "model", block_size=SIZE, kv_transfer_config=beside(FAILING))


def ask_with(llm, prompt, **extra):
    parameters = sampling(1, extra_args=extra)
    (output,) = llm.generate([{"prompt_token_ids": prompt}], parameters, use_tqdm=False)
    step_until_idle(llm)
    finish_saves(llm)
    return output.outputs[0].finish_reason, output.kv_transfer_params


def test_a_hit_is_right_and_a_failed_load_of_ours_is_recomputed(host, engine, fresh):
    prompt = fresh(4 * SIZE + 9)
    cold = engine.ask(prompt)
    engine.call(reset)
    warm = engine.ask(prompt)
    assert warm.cached == 4 * SIZE
    assert agree(warm, cold)
    engine.call(reset)
    reply, loads = engine.call(ask_with_every_load_short, prompt)
    assert (reply.cached, loads) == (0, 1)
    assert agree(reply, cold)
    engine.call(reset)
    host.zero_every_block()
    assert not agree(engine.ask(prompt), cold, 100 * TOLERANCE)


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_siblings_failure_follows_the_outer_policy_and_saves_nothing(
    host, engine, fresh, asynchronous
):
    prompt, before = fresh(4 * SIZE + 9), host.traffic("stored_blocks")
    reason, _ = engine.call(ask_with, prompt, offer=2 * SIZE, asynchronous=asynchronous)
    assert reason == "error"
    assert host.traffic("stored_blocks") == before
    engine.call(reset)
    engine.ask(prompt)
    engine.call(reset)
    warm = engine.ask(prompt)
    assert warm.cached == 4 * SIZE
    assert agree(warm, engine.ask_cold(prompt))


def test_a_prefill_is_handed_off_by_the_sibling_alone_and_is_still_saved(host, engine, fresh):
    before, wish = host.traffic("stored_blocks"), {"do_remote_decode": True}
    _, offer = engine.call(ask_with, fresh(4 * SIZE + 9), kv_transfer_params=wish)
    assert offer["do_remote_prefill"]
    assert "ucmd" not in offer
    assert host.traffic("stored_blocks") == before + 4


def prefill(llm, prompt):
    parameters = sampling(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    (output,) = llm.generate([{"prompt_token_ids": prompt}], parameters, use_tqdm=False)
    return output.kv_transfer_params


def decode(llm, prompt, offer):
    parameters = sampling(extra_args={"kv_transfer_params": offer})
    (output,) = llm.generate([{"prompt_token_ids": prompt}], parameters, use_tqdm=False)
    return as_reply(output)


def test_nixl_hands_a_prompt_off_that_ucmd_gave_the_prefill_engine(host, engine, fresh):
    prompt = fresh(4 * SIZE + 9)
    cold = engine.ask_cold(prompt)
    documented = json.loads(*manual.snippets("docs/vllm.md", "json"))
    ours, nixl = documented["kv_connector_extra_config"]["connectors"]
    ours |= connector(fixed_weights=True)
    nixl["kv_buffer_device"] = "cpu"
    with linked_hosts() as (network, _):  # UCX listens on every interface.
        prefiller, decoder = engines = [
            host.launch(
                host.directory / "model",
                network=network,
                env={
                    "VLLM_NIXL_SIDE_CHANNEL_PORT": port,
                    "UCX_TLS": "tcp",
                    "UCX_NET_DEVICES": "lo",
                },
                block_size=SIZE,
                kv_transfer_config=config,
            )
            for port, config in (("5600", documented), ("5700", beside(nixl)))
        ]
        for each in engines:
            each.wait_until_started()
        prefiller.ask(prompt)
        prefiller.call(reset)
        offer = prefiller.call(prefill, prompt)
        assert prefiller.call(counters)["vllm:external_prefix_cache_hits"] == 4 * SIZE
        assert "ucmd" not in offer
        loaded = host.traffic("loaded_blocks")
        reply = decoder.call(decode, prompt, offer)
        assert decoder.call(counters)["vllm:external_prefix_cache_hits"] > 4 * SIZE
        assert host.traffic("loaded_blocks") == loaded
        assert agree(reply, cold)
        for each in engines:
            each.kill()
