"""A request's keys stand for its adapter's and its images' contents, and for no id."""

import json
import re
import time
from types import SimpleNamespace

import pytest
from PIL import Image
from vllm.lora.request import LoRARequest

from engines.vllm.engine import agree, as_reply, finish_saves, sampling
from engines.vllm.models import save_adapter, save_model, save_vision_model
from engines.vllm.test_namespaces import LORA, configure
from support.hub import NEW, OLD, download, model_files, save_files
from ucmd.engine_shims.vllm.adapters import Adapters

RED, BLUE = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))


def describe(llm, prompt, image, uuid=None, **extra):
    request = {"prompt_token_ids": prompt, "multi_modal_data": {"image": image}, **extra}
    if uuid:
        request["multi_modal_uuids"] = {"image": uuid}
    (output,) = llm.generate(request, sampling(), use_tqdm=False)
    finish_saves(llm)
    return as_reply(output)


def forget(llm):
    """Empties the engine's own caches, as time would."""
    assert llm.reset_prefix_cache()
    llm.reset_mm_cache()
    llm.llm_engine.reset_encoder_cache()


@pytest.mark.every_release
def test_an_id_that_a_client_chose_is_not_shared(host, fresh):
    model = save_vision_model(host.directory / "model")
    fixed = {"kv_connector_extra_config": {"fixed_weights": True}}
    transfer = {"kv_connector": "ucmd", "kv_role": "kv_both", **fixed}
    first, second = (
        host.launch(model, skip_tokenizer_init=False, kv_transfer_config=transfer) for _ in "12"
    )
    first.wait_until_started(), second.wait_until_started()
    # With options for its media, vLLM hashes a client's id and marks the result as content.
    for options in ({}, {"mm_processor_kwargs": {"do_normalize": True}}):
        prompt = fresh(300)
        red = first.call(describe, prompt, RED, "photo", **options)
        blue = second.call(describe, prompt, BLUE, "photo", **options)
        assert blue.cached == 0
        assert not agree(blue, red)

    prompt = fresh(300)
    cold = first.call(describe, prompt, RED)
    warm = second.call(describe, prompt, RED)
    assert warm.cached == 256
    assert agree(warm, cold)

    first.call(describe, prompt, RED, "own")
    first.call(forget)
    assert first.call(describe, prompt, RED, "own").cached == 256


def test_engines_that_apply_an_adapter_to_different_modules_do_not_share(host, fresh):
    model = save_model("full", host.directory / "model")
    adapter = "tuned", 1, save_adapter(host.directory / "adapter", seed=1)
    engines = [host.launch(model, **LORA, lora_target_modules=t) for t in (["o_proj"], None)]
    prompt = fresh(300)
    for engine in engines:
        engine.wait_until_started().ask(fresh(5), adapter=adapter)  # It is hashed meanwhile.
    partial, whole = (engine.ask(prompt, adapter=adapter) for engine in engines)
    assert host.traffic("stored_blocks") == 4
    assert whole.cached == 0
    assert not agree(whole, partial)

    # A running engine has settled settings of its own accord, and none of those counts.
    facts = [
        json.loads(space["description"])["facts"] for space in host.daemon.stats()["namespaces"]
    ]
    added = [[name for name in each if re.search(r"_config\.|^VLLM_", name)] for each in facts]
    assert [names for names in added if names] == [["lora_config.target_modules"]]


@pytest.mark.parametrize("moves", [False, True])
def test_an_adapter_from_the_hub_counts_only_once_the_workers_have_it(tmp_path, monkeypatch, moves):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    download(tmp_path, "org/adapter", NEW, {"adapter_model.safetensors": b"new"})
    download(tmp_path, "org/adapter", OLD, {"adapter_model.safetensors": b"old"})
    adapters = Adapters(configure(save_files(tmp_path / "model", model_files()), **LORA))
    monkeypatch.setattr("ucmd.engine_shims.vllm.adapters._WAIT_SECONDS", 10)
    adapter = LoRARequest("tuned", 1, "org/adapter")
    request = SimpleNamespace(lora_request=adapter, num_output_tokens=0, is_finished=lambda: False)
    assert adapters.salt(request) is None
    if moves:
        time.sleep(0.02)
        download(tmp_path, "org/adapter", NEW, {})
    request.num_output_tokens = 1
    salt = adapters.salt(request)
    assert salt is None if moves else OLD.encode() in salt
