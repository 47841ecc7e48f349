"""Engines of different tensor-parallel sizes and pipeline splits share."""

from dataclasses import replace

import pytest

from engines.vllm.engine import TOLERANCE, agree, connector, distance, generate, reset, scheduler_of
from engines.vllm.host import Host
from engines.vllm.models import KINDS, save_model
from engines.vllm.test_handoff import count, prefill, with_params
from ucmd.engine_shims.vllm.identity import Identity
from ucmd.engine_shims.vllm.splits import Splits

FIXED = {"kv_transfer_config": connector(fixed_weights=True)}
# With 4 ranks, two have each KV head.
SIZES = {
    "1 rank": {},
    "2 ranks": {"tensor_parallel_size": 2},
    "4 ranks": {"tensor_parallel_size": 4},
    "2 stages": {"pipeline_parallel_size": 2},
}


@pytest.fixture(scope="module")
def fleet():
    """The model has a group of full attention and one with a window."""
    with Host() as host:
        model = save_model("sliding-window", host.directory / "model")
        engines = {name: host.launch(model, **size, **FIXED) for name, size in SIZES.items()}
        yield host, {name: engine.wait_until_started() for name, engine in engines.items()}


def swap_two_heads(llm):
    """From now on the engine saves each of its two KV heads as the other."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    worker = get_kv_transfer_group()._worker
    start = worker._start_saves

    def swap_and_start(*arguments):
        if worker._saves:
            # The groups' tensors lie over one another.
            for tensor in {t.data_ptr(): t for group in worker._tensors for t in group}.values():
                tensor.copy_(tensor.flip(-3))
            worker._start_saves = start
        start(*arguments)

    worker._start_saves = swap_and_start


def layouts_if_quantised(worker):
    """No such format runs on a CPU, so the layers' specs only say that they have one."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group
    from vllm.v1.kv_cache_interface import KVQuantMode

    side = get_kv_transfer_group()._worker
    specs = {n: replace(spec, kv_quant_mode=KVQuantMode.NVFP4) for n, spec in side._specs.items()}
    splits = Splits(side._config, [], specs, side._formats(), side.shard.name.partition("1 ")[2])
    pairs = zip(side._groups, side._tensors, strict=True)
    layouts = [splits.layout(group.layers, tensors) for group, tensors in pairs]
    return side.shard._replace(layouts=layouts, packing="NVFP4", unsplit=splits.obstacle)


def open_as_if_quantised(llm):
    side = scheduler_of(llm).connector._scheduler
    identity = Identity(side._config, side._block_tokens, [each.window for each in side._groups])
    identity.add_shards(llm.collective_rpc(layouts_if_quantised))
    side.quantised = side._client.open(identity.namespace())
    side.quantised.match([bytes(16)])


@pytest.mark.parametrize("writer", SIZES)
def test_what_one_size_stored_hits_on_every_other(fleet, fresh, writer):
    host, engines = fleet
    size = engines[writer].block_tokens
    prompt = fresh(3 * size + 9)
    cold = engines[writer].ask(prompt, new_tokens=4)
    stored = host.traffic("stored_bytes")
    readers = [engine for name, engine in engines.items() if name != writer]
    warm = [engine.ask(prompt, new_tokens=4) for engine in readers]
    assert [reply.cached for reply in warm] == [3 * size] * 3
    assert host.traffic("stored_bytes") == stored
    for engine, reply in zip(readers, warm, strict=True):
        own = engine.ask_cold(prompt, new_tokens=4)
        assert agree(reply, own, max(TOLERANCE, 2 * distance(cold, own)))
    assert len({space["family"] for space in host.daemon.stats()["namespaces"]}) == 1


def test_the_comparison_fails_with_two_heads_swapped(fleet, fresh):
    _, engines = fleet
    prompt = fresh(2 * engines["1 rank"].block_tokens + 9)
    engines["1 rank"].call(swap_two_heads)
    engines["1 rank"].ask(prompt, new_tokens=1)
    engines["1 rank"].call(reset)
    for name in ("2 ranks", "4 ranks"):
        warm = engines[name].ask(prompt)
        assert warm.cached == len(prompt) - 9
        assert not agree(warm, engines[name].ask_cold(prompt), 100 * TOLERANCE)


def test_a_decoder_of_another_size_takes_a_hand_off(fleet, fresh):
    host, engines = fleet
    prompt, decoder = fresh(2 * engines["2 ranks"].block_tokens + 9), engines["4 ranks"]
    handoffs, hits = host.traffic("handoffs"), count(decoder, "external_prefix_cache_hits")
    params = engines["2 ranks"].call(prefill, prompt)
    (warm,) = decoder.call(generate, [prompt], **with_params(params))
    assert count(decoder, "external_prefix_cache_hits") == hits + len(prompt) - 9
    assert host.traffic("handoffs") == handoffs + 1
    assert agree(warm, decoder.ask_cold(prompt))


def test_recurrent_states_are_split_as_vllm_says(host, fresh):
    model = save_model("recurrent", host.directory / "model")
    settings = KINDS["recurrent"].settings | FIXED
    two, one = host.launch(model, tensor_parallel_size=2, **settings), host.start(model, **settings)
    two.wait_until_started()
    for writer, reader in ((one, two), (two, one)):
        prompt = fresh(one.block_tokens + 9)
        cold, warm = writer.ask(prompt, new_tokens=1), reader.ask(prompt, new_tokens=1)
        own = reader.ask_cold(prompt, new_tokens=1)
        assert warm.cached == one.block_tokens
        assert distance(warm, own) <= max(2 * distance(cold, own), 0.05)  # It is in bfloat16.
    host.zero_every_block()
    one.call(reset)
    assert distance(one.ask(prompt, new_tokens=1), own) > 0.15


def test_doctor_says_why_a_packed_format_does_not_share(fleet):
    host, engines = fleet
    for name in ("1 rank", "2 ranks"):
        engines[name].call(open_as_if_quantised)
    findings = " ".join(host.daemon.ctl("doctor").stdout.split())
    assert "the KV format NVFP4 is not known to split by head" in findings, findings
