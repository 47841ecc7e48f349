"""Which engines share, and which are refused at start-up."""

import shutil
import threading
import time

import pytest
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker
from sglang.srt.runtime_context import get_context

from engines.sglang.models import prompt, save_model
from engines.sglang.tree import Tree
from support.daemon import eventually
from support.stores import Directory, await_serving
from ucmd.engine_shims.common import fingerprint
from ucmd.engine_shims.common.versions import UnsupportedEngine
from ucmd.engine_shims.sglang import contract, identity

FIXED = {"linker_extra_config": {"fixed_weights": True}}
YARN = '{"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0}}'


def test_the_weights_name_a_model_and_its_path_does_not(start_tree, model, tmp_path):
    start_tree().compute(prompt(100))
    copy = str(shutil.copytree(model, tmp_path / "copy"))
    assert start_tree(model=copy).hit(prompt(100)) == 96
    assert start_tree(model=save_model(copy, seed=1)).hit(prompt(100)) == 0


def hit_with_a_salt(pipe, socket, model):
    return hash("text"), Tree(socket, model, "full").hit(prompt(100), cache_salt="tenant")


def test_engines_share_whatever_their_hash_seed(
    start_tree, start_child, daemon, model, monkeypatch
):
    start_tree().compute(prompt(100), cache_salt="tenant")
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    their_hash, hit = start_child(hit_with_a_salt, daemon.socket, model).receive()
    assert their_hash != hash("text")
    assert hit == 96


def test_another_setting_that_changes_the_bytes_misses(start_tree, tmp_path):
    (scales := tmp_path / "scales.json").write_text("{}")
    engine = {"dtype": torch.float8_e4m3fn}
    start_tree(**engine).compute(prompt(100))
    for change in (
        {"dtype": torch.float8_e5m2},  # Both are stored as bytes.
        {"json_model_override_args": YARN},
        {"attention_backend": "triton"},
        {"quantization_param_path": str(scales)},
        {"page": 32},
        {"kind": "hnd"},
    ):
        assert start_tree(**engine | change).hit(prompt(100)) == 0, change
    assert start_tree(**engine).hit(prompt(100)) == 96


def test_salts_share_nothing(start_tree):
    start_tree().compute(prompt(100), cache_salt="a")
    tree = start_tree()
    assert [tree.hit(prompt(100), cache_salt=salt) for salt in ("b", None, "a")] == [0, 0, 96]


def test_a_new_adapter_at_the_same_path_misses(start_tree, tmp_path):
    lora_id = LoRARef.deterministic_id("tuned", str(tmp_path))
    adapters = [LoRARef(lora_id=lora_id, lora_name="tuned", lora_path=str(tmp_path))]
    (tmp_path / "adapter_model.safetensors").write_bytes(b"first")
    start_tree(lora_paths=adapters).compute(prompt(100), lora_id=lora_id)
    tree = start_tree(lora_paths=adapters)
    assert [tree.hit(prompt(100)), tree.hit(prompt(100), lora_id=lora_id)] == [0, 96]
    (tmp_path / "adapter_model.safetensors").write_bytes(b"other")
    assert start_tree(lora_paths=adapters).hit(prompt(100), lora_id=lora_id) == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"weight_cache_mode": "client"}, "--weight-cache-mode client"),
        ({"started_at": time.time() - 1}, "changed after the engine began"),
    ],
)
def test_weights_that_are_not_known_are_not_shared(start_tree, caplog, options, reason):
    start_tree(**options).compute(prompt(100))
    assert start_tree(**options).hit(prompt(100)) == 0
    assert reason in caplog.text


def test_requests_miss_until_the_weights_are_hashed(start_tree, monkeypatch, cleanups):
    start_tree().compute(prompt(100))
    hashed, original = threading.Event(), fingerprint.fingerprint
    cleanups.callback(hashed.set)
    monkeypatch.setattr("ucmd.engine_shims.common.identity.START_UP_WAIT_SECONDS", 0)
    monkeypatch.setattr(
        fingerprint, "fingerprint", lambda *a, **k: hashed.wait() and original(*a, **k)
    )
    tree = start_tree()
    tree.compute(prompt(100, seed=1))
    assert tree.hit(prompt(100)) == 0
    hashed.set()
    eventually(lambda: tree.hit(prompt(100)) == 96)


def attach_again(tree):
    tree.cache.linker_attachment.detach()
    tree.flush()
    tree.cache.linker_attachment.attach()


def name_a_new_version(tree):
    get_context().override("scheduler.weight_version", weight_version="2")


@pytest.mark.parametrize(
    ("event", "config", "hit"),
    [
        (lambda tree: tree.flush(), None, 0),
        (lambda tree: tree.flush(), FIXED, 96),
        (attach_again, None, 0),
        (attach_again, FIXED, 96),
        (name_a_new_version, FIXED, 0),
    ],
)
def test_after_what_may_be_a_weight_update_nothing_is_shared_either_way(
    start_tree, daemon, monkeypatch, event, config, hit
):
    monkeypatch.setenv("UCM_SOCKET", str(daemon.socket))
    start_tree().compute(prompt(100))
    tree = start_tree(config=config)
    monkeypatch.setattr(identity, "_started_at", time.time)
    event(tree)
    assert tree.hit(prompt(100)) == hit
    tree.compute(prompt(100, seed=1))
    assert daemon.dram()["blocks"] == 12
    assert start_tree().hit(prompt(100, seed=1)) == hit


def test_a_private_engines_pages_stay_in_memory_and_go_with_it(
    start_tree, start_daemon, directory, drive
):
    store = Directory(directory).start()
    daemon = await_serving(start_daemon("--store", store.url, "--ssd", f"{drive}:16M"))
    tree = start_tree(socket=daemon.socket)
    tree.compute(prompt(40))
    tree.flush()
    tree.compute(prompt(100))
    daemon.flush()
    # The third record in the store lists the namespace in its family.
    assert (daemon.dram()["blocks"], daemon.ssd()["blocks"], len(store.files())) == (8, 2, 3)
    tree.close()
    eventually(lambda: daemon.dram()["blocks"] == 2, 30)


REFUSALS = {
    "pipeline parallelism": {"pp_size": 2},
    "support context parallelism": {"attn_cp_size": 2, "tp_size": 2},
    "decode context parallelism": {"dcp_size": 2, "tp_size": 2},
    "int8 Mamba checkpoints": {"enable_int8_mamba_checkpoint": True},
    "diffusion models": {"dllm_algorithm": "LowConfidence"},
    "the KV pool MHATokenToKVPoolFP4": {"kind": "fp4"},
    "'tsak'; it has task, fixed": {"config": {"linker_extra_config": {"tsak": "chat"}}},
    "valid boolean": {"config": {"linker_extra_config": {"fixed_weights": "false"}}},
}


def test_what_cannot_work_is_refused_by_name(start_tree):
    for reason, options in REFUSALS.items():
        with pytest.raises(UnsupportedEngine, match=reason):
            start_tree(**options)


def test_small_pages_get_a_warning(start_tree, caplog):
    start_tree()
    assert "--page-size" not in caplog.text
    start_tree(page=1)
    assert "--page-size 1 wastes" in caplog.text


def test_another_version_gets_a_warning_and_another_contract_a_refusal(monkeypatch, caplog):
    contract.check_for_linker()
    assert not caplog.text
    monkeypatch.setattr(contract, "VERSION", "1.1.0")
    contract.check_for_linker()
    assert "tested with SGLang 1.0.1, not with this 1.1.0" in caplog.text
    monkeypatch.delattr(UnifiedCacheLinker, "prefetch")
    with pytest.raises(UnsupportedEngine, match=r"Linker\.prefetch; install SGLang 1\.0\.1"):
        contract.check_for_linker()
