"""Engines and requests share blocks if they would compute the same bytes, and only then."""

import os
import shutil
import signal
from typing import NamedTuple

import pytest
from PIL import Image

from engines.vllm.engine import Engine, agree, connector, distance, generate, reset
from engines.vllm.host import Host
from engines.vllm.models import save_adapter, save_model, save_vision_model
from support.daemon import eventually, stop_process
from support.stores import Directory, await_serving

FOLDERS = ("one", "other", "replaced")
LORA = {"enable_lora": True, "max_lora_rank": 8}
SMALL_POOL = {"num_gpu_blocks_override": 8, "max_model_len": 512}


class Base(NamedTuple):
    host: Host
    model: object
    engine: Engine

    def adapter(self, name):
        return self.host.directory / name


@pytest.fixture(scope="module")
def base():
    with Host() as host:
        model = save_model("full", host.directory / "model")
        for seed, name in enumerate(FOLDERS):
            save_adapter(host.directory / name, seed)
        yield Base(host, model, host.start(model, **LORA))


@pytest.fixture
def launch(base, cleanups):
    def launch(model=base.model, **settings):
        engine = base.host.launch(model, **settings)
        cleanups.callback(engine.kill)
        return engine

    return launch


def test_engines_share_whatever_their_hash_seed_algorithm_and_path(base, launch, fresh):
    copy = shutil.copytree(base.model, base.host.directory / "copy")
    others = [launch(copy, env={"PYTHONHASHSEED": "7"}), launch(prefix_caching_hash_algo="xxhash")]
    for other in others:
        ours, theirs = fresh(300), fresh(254)
        cold, warm = base.engine.ask(ours), other.wait_until_started().ask(ours)
        assert warm.cached == 256
        assert agree(warm, cold)
        theirs += other.ask(theirs, new_tokens=4).tokens
        assert base.engine.ask(theirs).cached == 256


def test_a_producer_only_saves_and_a_consumer_only_loads(base, launch, fresh):
    engines = [
        launch(kv_transfer_config=connector(role)) for role in ("kv_producer", "kv_consumer")
    ]
    for engine, expected in zip(engines, [(0, 256), (256, 0)], strict=True):
        ours, theirs = fresh(300), fresh(300)
        base.engine.ask(ours)
        loaded = engine.wait_until_started().ask(ours).cached
        engine.ask(theirs)
        assert (loaded, base.engine.ask(theirs).cached) == expected


def test_another_rope_scaling_or_new_weights_under_the_same_name_miss(base, launch, fresh):
    name = shutil.copytree(base.model, base.host.directory / "name")
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    old, scaled = launch(name), launch(hf_overrides={"rope_parameters": rope})
    prompt = fresh(300)
    cold = old.wait_until_started().ask(prompt)
    old.kill()
    for other in (launch(save_model("full", name, seed=1)), scaled):
        reply = other.wait_until_started().ask(prompt)
        assert reply.cached == 0
        assert distance(reply, cold) > 0.01
    assert base.engine.ask(prompt).cached == 256


def test_a_request_hits_only_under_its_own_salt_and_adapter(base, launch, fresh):
    prompt = fresh(300)
    one, other, replaced = (("name", n, base.adapter(f)) for n, f in enumerate(FOLDERS, 1))
    requests = [{}, {"salt": "a"}, {"salt": "b"}, {"adapter": one}, {"adapter": other}]
    for adapter in (one, other, replaced):
        base.engine.ask(fresh(5), adapter=adapter)  # It is hashed meanwhile.
    cold = [base.engine.ask(prompt, **request) for request in requests]
    old = base.engine.ask(prompt, adapter=replaced)
    assert not any(reply.cached for reply in [*cold, old])

    save_adapter(base.adapter("replaced"), seed=9)
    second = launch(**LORA).wait_until_started()
    for adapter in (one, other, replaced):
        second.ask(fresh(5), adapter=adapter)
    warm = [second.ask(prompt, **request) for request in requests]
    assert all(reply.cached == 256 for reply in warm)
    assert all(map(agree, warm, cold))
    new = second.ask(prompt, adapter=replaced)
    assert new.cached == 0
    assert distance(new, old) > 0.01

    # The first engine has the old weights in memory, though the path now leads to the new.
    prompt = fresh(300)
    base.engine.ask(prompt, adapter=replaced)
    assert second.ask(prompt, adapter=replaced).cached == 0
    assert "ucmd skips the adapter 'name'" in base.engine.log()


@pytest.mark.every_release
def test_the_same_tokens_with_another_image_miss(host, fresh):
    model = save_vision_model(host.directory / "model")
    engine = host.start(
        model, skip_tokenizer_init=False, kv_transfer_config=connector(fixed_weights=True)
    )
    prompt = fresh(300)
    red, blue = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    cold = engine.ask(prompt, image=red)
    engine.call(reset)
    other, warm = engine.ask(prompt, image=blue), engine.ask(prompt, image=red)
    assert (other.cached, warm.cached) == (0, 256)
    assert agree(warm, cold)
    assert not agree(other, cold)


def scale_weights(model):
    for weights in model.parameters():
        weights.data *= 1.2


def update_under_a_stalled_save(llm, prompt, daemon):
    stop_process(daemon)
    try:
        generate(llm, [prompt], new_tokens=1, skip_reading_prefix_cache=True)
        llm.apply_model(scale_weights)
        reset(llm)
    finally:
        os.kill(daemon, signal.SIGCONT)


def test_an_engine_whose_weights_were_updated_shares_only_with_itself(base, launch, fresh):
    updated = launch(**SMALL_POOL).wait_until_started()
    stored, in_flight, later = fresh(300), fresh(300), fresh(300)
    old = updated.ask(stored)
    updated.call(update_under_a_stalled_save, in_flight, base.host.daemon.process.pid)

    new = [updated.ask(prompt) for prompt in (stored, in_flight, later)]
    assert not any(reply.cached for reply in new)
    assert distance(new[0], old) > 0.01
    assert base.engine.ask(later).cached == 0
    for prompt in (stored, in_flight):
        assert agree(base.engine.ask(prompt), base.engine.ask_cold(prompt))

    updated.call(generate, [fresh(500), fresh(500)])  # They push all else out of vLLM's own cache.
    warm = updated.ask(stored)
    assert warm.cached == 256
    assert agree(warm, new[0])


def test_with_fixed_weights_only_a_reset_of_the_connector_makes_an_engine_private(
    base, fresh, directory, drive, cleanups
):
    """What it saves from then on stays in memory, and goes when it exits."""
    store = Directory(directory).start()
    host = cleanups.enter_context(Host(flags=("--store", store.url, "--ssd", f"{drive}:64M")))
    daemon = await_serving(host.daemon)
    engine = host.start(base.model, kv_transfer_config=connector(fixed_weights=True))
    prompt = fresh(300)
    engine.ask(prompt)
    engine.call(reset)
    assert engine.ask(prompt).cached == 256
    engine.call(reset, reset_connector=True)
    assert engine.ask(prompt).cached == 0

    daemon.flush()
    assert (daemon.dram()["blocks"], daemon.ssd()["blocks"]) == (4, 2)
    assert len(store.files()) == 2 + 1  # One lists the shared namespace under its family.
    engine.kill()
    eventually(lambda: daemon.dram()["blocks"] == 2, 30)
