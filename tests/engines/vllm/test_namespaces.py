"""Which namespace an engine is in, given vLLM's real configuration. No engine is started."""

import dataclasses
import json
import os
import time
from unittest import mock

import pytest
import torch
import transformers
import vllm
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from engines.vllm.engine import connector
from support.hub import NEW, OLD, download, model_files, save_files
from support.namespaces import digest_in
from ucmd import block_layout
from ucmd.engine_shims.vllm.identity import Identity
from ucmd.engine_shims.vllm.messages import Shard

LORA = {"enable_lora": True}
INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
DRAFT = {"method": "draft_model", "num_speculative_tokens": 2}
# What the connector of commit 252ff59 gives for the same calls, by the version of transformers.
RELEASED = {
    "5.25.1": [  # With vLLM 0.35.
        "8e65baada388ebd5f01d027b8a0a4b05",
        "19ac3be6ef93fd25f010463f54377405",
        "d5581761c854ba5ad46ad08329be023c",
        "e8e91ca605bab2afa8076d8d39547621",
    ],
    "5.27.1": [  # With vLLM 0.36.
        "bfcf4ff85146ae9eb5b4e918e54f88b0",
        "9fd6ea2055eb72c3a12b532d18ddc0a3",
        "8b92d9a1943938fbc5764aa0e9f03b3e",
        "7e8a1c3dd41071b1e8b3611df304d9c4",
    ],
}
SECRET = "hf_s3cr3t"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_files(tmp_path_factory.mktemp("model"), model_files())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def configure(model, **settings):
    transfer = vllm.config.KVTransferConfig(**connector())
    arguments = EngineArgs(
        model=str(model), skip_tokenizer_init=True, kv_transfer_config=transfer, **settings
    )
    arguments.model = str(model)  # As with a network. With none, vLLM swaps a name for its path.
    time.sleep(0.02)  # The clock of files is coarse.
    return arguments.create_engine_config()


def namespace_of(config, env=None):
    with mock.patch.dict(os.environ, env or {}):
        identity = Identity(config, 16, [None])
    layouts = [block_layout([torch.zeros(1, 16, 8)])]
    identity.add_shards([Shard("shard", 0, layouts, "packing", "host", "", "")])
    return identity.namespace()


def namespace(model, env=None, **settings):
    with mock.patch.dict(os.environ):  # vLLM sets variables of its own.
        return namespace_of(configure(model, **settings), env)


@pytest.fixture(scope="module")
def ordinary(model):
    return namespace(model)


@pytest.mark.skipif(
    transformers.__version__ not in RELEASED, reason="another version gives another configuration"
)
def test_ordinary_engines_keep_the_digests_of_the_first_release(model, ordinary, hub, daemon):
    download(hub, "org/name", OLD, model_files())
    others = [
        namespace("org/name"),
        namespace(model, dtype="float32", hf_overrides={"rms_norm_eps": 0.1}),
        namespace(model, **LORA, speculative_config={"model": "org/name", **DRAFT}),
    ]
    digests = [digest_in(daemon, space) for space in (ordinary, *others)]
    assert digests == RELEASED[transformers.__version__]


@pytest.mark.parametrize(
    "settings",
    [
        {"served_model_name": "chat", "seed": 7, "hf_token": SECRET, "max_logprobs": 3},
        {"max_num_seqs": 3, "max_num_batched_tokens": 512, "max_model_len": 512},
        {"kv_cache_memory_bytes": 1 << 26, "num_gpu_blocks_override": 99},
        {"enforce_eager": True, "optimization_level": 0, "enable_prefix_caching": False},
        {"data_parallel_size": 2, "data_parallel_rpc_port": 1234},
        {"model_loader_extra_config": {"enable_multithread_load": True}},
        {**LORA, "max_lora_rank": 8, "max_loras": 2},
        {"env": {"VLLM_PORT": "1234", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_API_KEY": SECRET}},
        {"env": {"VLLM_USE_DEEP_GEMM": "0", "VLLM_CPU_KVCACHE_SPACE": "1"}},
        {"env": {"VLLM_BATCH_INVARIANT": "0", "VLLM_FLOAT32_MATMUL_PRECISION": "highest"}},
        {"env": {"VLLM_SERVICE_HOST": "10.0.0.1"}},  # Kubernetes sets it for a service `vllm`.
    ],
    ids=str,
)
def test_what_cannot_change_the_kv_plays_no_part(model, ordinary, settings):
    other = namespace(model, **settings)
    assert other == ordinary
    assert SECRET not in repr(other)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lora_config.target_modules", {**LORA, "lora_target_modules": ["o_proj"]}),
        ("load_config.ignore_patterns", {"ignore_patterns": ["*.safetensors"]}),
        ("additional_config.scale", {"additional_config": {"scale": 2}}),
        ("scheduler_config.scheduler_cls", {"scheduler_cls": "lab.Scheduler"}),
        ("attention_config.indexer_kv_dtype", {"attention_config": {"indexer_kv_dtype": "fp8"}}),
        ("VLLM_BATCH_INVARIANT", {"env": INVARIANT}),
        ("VLLM_CPU_INT4_W4A8", {"env": {"VLLM_CPU_INT4_W4A8": "0"}}),
    ],
)
def test_what_may_change_the_kv_counts_and_is_named(model, ordinary, name, settings):
    other = namespace(model, **settings)
    assert other != ordinary
    assert other.model == ordinary.model
    assert name in other.labels.keys() - ordinary.labels.keys()


def test_a_worker_of_another_package_may_change_the_weights(model):
    assert "@private:" in namespace(model, worker_cls="lab.Worker").model


def test_rounding_counts_between_engines_that_promise_determinism(model, monkeypatch):
    first = namespace(model, INVARIANT)
    assert first.model.startswith("llama@files:")
    limits = {"max_num_seqs": 3, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 1 << 26}
    assert namespace(model, INVARIANT | {"VLLM_PORT": "1234"}, **limits) == first
    assert namespace(model, INVARIANT, enforce_eager=True) != first
    assert namespace(model, INVARIANT | {"VLLM_USE_DEEP_GEMM": "0"}) != first
    monkeypatch.setattr(current_platform, "get_device_name", lambda: "Another GPU")
    assert namespace(model, INVARIANT) != first


def test_another_fp8_format_counts_only_for_engines_that_use_fp8(model, ordinary, monkeypatch):
    config = configure(model)
    config.cache_config.cache_dtype = "fp8"  # vLLM refuses it on most CPUs.
    usual = namespace_of(config)
    monkeypatch.setattr(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fnuz)
    assert namespace_of(config) != usual
    assert namespace(model) == ordinary


def test_a_setting_of_a_later_vllm_counts_off_its_default_and_is_not_shown(model, ordinary):
    config = configure(model)
    later = dataclasses.make_dataclass(
        "CacheConfig", [("novelty", object, "off")], bases=(type(config.cache_config),)
    )
    object.__setattr__(config.cache_config, "__class__", later)
    assert namespace_of(config) == ordinary
    config.cache_config.novelty = SECRET
    assert "cache_config.novelty" in namespace_of(config).facts
    assert SECRET not in repr(namespace_of(config))
    config.cache_config.novelty = object()  # Forked processes can have equal addresses.
    assert "@private:" in namespace_of(config).model


def test_a_variable_of_a_later_vllm_counts_off_its_default(model, ordinary, monkeypatch):
    monkeypatch.setitem(envs.environment_variables, "VLLM_NEW", lambda: os.getenv("VLLM_NEW", "0"))
    assert namespace(model, {"VLLM_NEW": "0"}) == ordinary
    other = namespace(model, {"VLLM_NEW": SECRET})
    assert other != ordinary
    assert SECRET not in repr(other)


def test_secrets_within_settings_that_count_are_not_shown(model):
    other = namespace(
        model,
        hf_overrides={"use_auth_token": SECRET, "store": {"api_key": SECRET}},
        model_loader_extra_config={"s3": SECRET},
    )
    assert SECRET not in repr(other)


def test_another_packages_plug_in_counts(model, ordinary, tmp_path, monkeypatch):
    files = {
        "METADATA": b"Name: lab\nVersion: 1.0\n",
        "entry_points.txt": b"[vllm.general_plugins]\nlab = os:getpid\n",
    }
    save_files(tmp_path / "lab-1.0.dist-info", files)
    monkeypatch.syspath_prepend(tmp_path)
    assert namespace(model).facts["plug-in lab"] == "1.0"
    assert namespace(model, {"VLLM_PLUGINS": "ucmd"}) == ordinary


def test_a_model_has_the_names_that_operators_know(hub):
    snapshot = download(hub, "org/name", OLD, model_files())
    assert namespace("org/name", served_model_name="chat").names == ["chat", "org/name"]
    assert namespace(snapshot).names == ["org/name"]


def test_a_branch_that_moves_after_vllm_has_resolved_it_does_not_rename_the_weights(hub):
    download(hub, "org/name", OLD, model_files())
    config = configure("org/name")
    download(hub, "org/name", NEW, model_files(b"later"))
    assert namespace_of(config).model == f"llama@hub:{OLD}"


def test_an_overwritten_snapshot_is_not_its_commit(hub):
    snapshot = download(hub, "org/name", OLD, model_files())
    config = configure("org/name")
    time.sleep(0.02)
    (snapshot / "model.safetensors").write_bytes(b"fine-tuned")
    assert "@private:" in namespace_of(config).model
    assert "@files:" in namespace("org/name").model


def test_an_overwritten_draft_is_not_its_commit(model, hub):
    snapshot = download(hub, "org/draft", OLD, model_files())
    (snapshot / "model.safetensors").write_bytes(b"fine-tuned")
    assert OLD not in namespace(model, speculative_config={"model": "org/draft", **DRAFT}).model


def test_remote_code_from_another_repository_counts(hub):
    download(hub, "org/name", OLD, model_files(auto_map={"AutoModel": "org/code--model.Model"}))
    spaces = []
    for commit in (OLD, NEW):
        download(hub, "org/code", commit, {"model.py": json.dumps(commit).encode()})
        spaces.append(namespace("org/name", trust_remote_code=True))
    assert spaces[0].model == spaces[1].model
    assert spaces[0] != spaces[1]


def test_a_download_folder_plays_no_part(hub, tmp_path):
    """vLLM puts the weights there, and the configuration in the default cache."""
    files = model_files()
    download(tmp_path / "there", "org/name", OLD, {"model.safetensors": files.popitem()[1]})
    snapshot = download(hub, "org/name", OLD, files)
    there = namespace("org/name", download_dir=str(tmp_path / "there"))
    (snapshot / "config.json").unlink()
    download(hub, "org/name", OLD, model_files())
    assert there == namespace("org/name")
