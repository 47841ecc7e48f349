"""Kinds of cache group, and context parallelism. Only chunked attention has kernels for a CPU."""

import contextlib

import pytest

from engines.vllm.engine import TOLERANCE, agree, connector, reset
from engines.vllm.models import save_model

SIZE = 32


@pytest.fixture
def simulate(host, monkeypatch):
    """Returns two engines, given a function from vLLM's managers and `Layer` to their layers."""
    from vllm.v1.core import single_type_kv_cache_manager as managers

    from engines.vllm.simulated import Layer, SimulatedEngine

    monkeypatch.setenv("UCM_SOCKET", str(host.daemon.socket))
    model = save_model("full", host.directory / "model")

    def start(*layers, **ranks):
        layers = [Layer(getattr(managers, f"{kind}Manager"), *rest) for kind, *rest in layers]
        engines = [SimulatedEngine(model, layers, **ranks) for _ in range(2)]
        for engine in engines:
            stack.callback(engine.close)
        return engines

    with contextlib.ExitStack() as stack:
        yield start


FULL = ("FullAttention",)
DRAFT = ("DFlashSlidingWindow", 16, {"sliding_window": 40, "num_speculative_tokens": 2})
MODELS = {
    "scratch buffer": [FULL, ("CircularBuffer", 4)],
    "scratch buffer that lengthens a block": [FULL, ("CircularBuffer", 6)],
    "bounded replay": [FULL, ("SlidingWindow", 16, {"sliding_window": 32, "bounded_replay": True})],
    "DeepSeek-V4.1": [
        ("FullAttention", 48),
        ("SlidingWindow", 16, {"sliding_window": 32, "bounded_replay": True}),
        ("SlidingWindow", 8, {"sliding_window": 8}),
        ("CircularBuffer", 4),
    ],
    "DFlash draft": [FULL, DRAFT],
    "chunked attention": [FULL, ("ChunkedLocalAttention", 16, {"attention_chunk_size": 64})],
    "reference window": [("RSWA", 16, {"rswa_window": 32})],
}


def check_hit_and_control(host, engines, fresh):
    first, second = engines
    prompt, control = fresh(6 * 48 + 15), fresh(6 * 48 + 15)
    assert [first.ask(prompt), second.ask(prompt)] == [0, 6 * 48]
    assert (first.wrong, second.wrong) == (0, 0)
    first.ask(control)
    host.zero_every_block()
    assert second.ask(control) == 6 * 48
    assert second.wrong > 0


@pytest.mark.parametrize("name", MODELS)
def test_a_hit_brings_all_that_the_layers_read(host, simulate, fresh, name):
    check_hit_and_control(host, simulate(*MODELS[name]), fresh)


@pytest.mark.parametrize(("decode_ranks", "prefill_ranks"), [(3, 1), (1, 2)])
def test_context_parallel_ranks_each_get_their_tokens(
    host, simulate, fresh, decode_ranks, prefill_ranks
):
    layers = [("FullAttention", 16, {}, True), ("SlidingWindow", 16, {"sliding_window": 40})]
    engines = simulate(*layers, decode_ranks=decode_ranks, prefill_ranks=prefill_ranks)
    check_hit_and_control(host, engines, fresh)
    (space,) = host.daemon.stats()["namespaces"]
    assert space["description"].count('"stage 1/1') == decode_ranks


def test_a_draft_needs_no_blocks_for_a_hit_far_from_the_requests_end(simulate, fresh):
    first, second = simulate(FULL, DRAFT)
    prompt = fresh(400)
    first.ask(prompt)  # The draft had blocks only at the ends of its steps of 128 tokens.
    assert second.ask(prompt[:160] + fresh(100)) == 160
    other = fresh(400)
    first.ask(other)
    assert second.ask(other[:160] + fresh(9)) == 128
    assert second.wrong == 0


def test_the_reply_of_a_reference_window_is_never_saved(simulate, fresh):
    first, second = simulate(*MODELS["reference window"])
    prompt = fresh(40)
    first.ask(prompt, new_tokens=30)
    assert second.ask(prompt + [7] * 30) == 32


@pytest.mark.every_release
def test_llama_4_hits_anywhere_in_a_chunk_and_loads_only_that_chunk(host, fresh):
    shape = {"attention_chunk_size": 4 * SIZE, "no_rope_layers": [1, 0], "moe_layers": []}
    shape |= {"interleave_moe_layer_step": 9, "intermediate_size_mlp": 64}
    model = save_model("full", host.directory / "model", model_type="llama4_text", **shape)
    transfer = connector(fixed_weights=True)
    engine = host.start(model, block_size=SIZE, kv_transfer_config=transfer)
    prompt = fresh(11 * SIZE + 9)
    cold = engine.ask(prompt)
    for blocks in (11, 8, 6):
        engine.call(reset)
        parting, before = prompt[: blocks * SIZE] + fresh(9), host.traffic("loaded_blocks")
        warm = engine.ask(parting)
        assert warm.cached == blocks * SIZE
        assert host.traffic("loaded_blocks") - before == blocks + blocks % 4
        assert agree(warm, engine.ask_cold(parting))
    engine.call(reset)
    host.zero_every_block()
    assert not agree(engine.ask(prompt), cold, 100 * TOLERANCE)
