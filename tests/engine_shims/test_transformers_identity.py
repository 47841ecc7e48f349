"""What, beyond its weights and configuration, decides a transformers model's namespace."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from support.effects import check_classified, variables_read_in
from support.namespaces import digest_in
from support.tiny_model import checked, generate, prompt, tiny_model
from ucmd import KVCache
from ucmd.engine_shims.transformers import CachedModel, Offload
from ucmd.engine_shims.transformers.effects import OPTIONS, VARIABLES
from ucmd.engine_shims.transformers.identity import Identifier
from ucmd.ipc.client.request import Request

# What the shim of commit 252ff59 gives, with transformers 5.27.1.
RELEASED = {
    "llama": "9552d83cb4b1ca42f3e2a964c727c909",
    "gpt2": "5adce63e3dadc68ebbfbf9c58c2deb42",
    "mixtral": "0710f4753fab2cb6c6357c9014a7b558",
}

REMOTE_CODE = """
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP

class Scaled(LlamaMLP):
    def forward(self, hidden):
        return super().forward(hidden) * FACTOR

class Model(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp = Scaled(config)

FACTOR = %d
"""


@pytest.fixture
def cached(client):
    cached = CachedModel(tiny_model(), client)
    generate(cached, prompt(100))
    return cached


def namespace(model, client):
    return Identifier(model, client, 16).identify().kv.namespace


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="the version is in the digest")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_ordinary_models_keep_the_digests_of_the_first_release(client, daemon, kind):
    model = tiny_model(kind)
    # Neither seeded numbers nor RoPE's frequencies are the same on every processor.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(0.5)
    assert digest_in(daemon, namespace(model, client)) == RELEASED[kind]


def test_every_variable_and_option_is_classified():
    check_classified(OPTIONS, vars(transformers.GenerationConfig()))
    package = Path(transformers.__file__).parent
    check_classified(VARIABLES, variables_read_in([package], "", skip=("testing_utils.py", "cli")))


def test_a_variable_counts_unless_it_is_known_to_be_harmless(cached, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    monkeypatch.setenv("TRANSFORMERS_SDPA_FORCE_GQA", "0")
    assert checked(cached, prompt(100)).loaded_tokens == 96
    monkeypatch.setenv("TRANSFORMERS_NOVELTY", "1")
    assert checked(cached, prompt(100)).loaded_tokens == 0


def test_a_deterministic_process_shares_only_with_its_like(cached, cleanups):
    cleanups.callback(torch.use_deterministic_algorithms, False)
    cleanups.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)
    assert checked(cached, prompt(100)).loaded_tokens == 96
    torch.use_deterministic_algorithms(True)
    assert [checked(cached, prompt(100)).loaded_tokens for _ in range(2)] == [0, 96]
    torch.set_num_threads(2)
    assert checked(cached, prompt(100)).loaded_tokens == 0


def test_a_lower_precision_of_products_counts(cached, cleanups):
    matmul = torch.backends.mkldnn.matmul
    cleanups.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    matmul.fp32_precision = "bf16"
    generate(cached, prompt(100))
    assert cached.last_reuse.loaded_tokens == 0


def scaled(function, factor):
    def wrapper(*arguments, **options):
        return function(*arguments, **options) * factor

    return wrapper


@pytest.mark.parametrize(
    ("owner", "name"), [(modeling_llama.LlamaMLP, "forward"), (modeling_llama, "rotate_half")]
)
def test_each_patch_of_the_models_code_has_its_own_blocks(cached, monkeypatch, owner, name):
    original, loaded = getattr(owner, name), []
    for factor in (2, 3, 2):
        monkeypatch.setattr(owner, name, scaled(original, factor))
        loaded.append(checked(cached, prompt(100)).loaded_tokens)
    assert loaded == [0, 0, 96]
    monkeypatch.setattr(owner, name, scaled(original, torch.tensor(2.0)))
    assert "a tensor that is not among its weights" in checked(cached, prompt(100)).bypassed


def test_each_version_of_remote_code_has_its_own_blocks(client, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    loaded = []
    for number, factor in enumerate((2, 3, 2)):
        folder = tmp_path / f"model{number}"
        tiny_model(auto_map={"AutoModelForCausalLM": "remote.Model"}).save_pretrained(folder)
        (folder / "remote.py").write_text(REMOTE_CODE % factor)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        loaded.append(checked(CachedModel(model, client), prompt(100)).loaded_tokens)
    assert loaded == [0, 0, 96]


def test_nothing_is_stored_after_a_write_through_data_during_a_request(client, daemon):
    model = tiny_model()

    def write(ids, scores):
        model.model.layers[1].self_attn.v_proj.weight.data[3, 5] += 1
        return scores

    generate(CachedModel(model, client), prompt(94), logits_processor=[write])
    assert daemon.stats()["traffic"]["stored_blocks"] == 0


def test_no_layer_is_shared_from_the_one_that_was_written_through_data(client, daemon, monkeypatch):
    model = tiny_model(num_hidden_layers=3)
    cached = CachedModel(model, client)
    generate(cached, prompt(20, seed=1), technique=Offload())  # It examines the model.
    before, store = daemon.stats()["traffic"]["stored_blocks"], KVCache.store

    def store_and_write(kv, keys, *arguments, **hints):
        if len(keys):
            model.model.layers[1].self_attn.v_proj.weight.data[3, 5] += 1
        return store(kv, keys, *arguments, **hints)

    monkeypatch.setattr(KVCache, "store", store_and_write)
    generate(cached, prompt(70), new_tokens=1, technique=Offload())
    assert daemon.stats()["traffic"]["stored_blocks"] - before == 4


def test_a_namespace_has_the_hubs_name_and_readable_parts(client):
    model = tiny_model(api_key="s3cr3t")
    model.config.name_or_path = "org/name"
    space = namespace(model, client)
    assert space.names == ["org/name"]
    assert space.labels["config.num_hidden_layers"] == "2"
    assert "s3cr3t" not in repr(space)


def test_the_daemon_is_told_of_the_reply_and_gets_only_what_it_admits(cached, monkeypatch):
    replies, match = [], Request.match

    def admit_three(request, *arguments, **options):
        answer = match(request, *arguments, **options)
        request.admitted = 3
        return answer

    monkeypatch.setattr(Request, "match", admit_three)
    monkeypatch.setattr(Request, "end", lambda _, reply_tokens: replies.append(reply_tokens))
    generate(cached, prompt(100, seed=1), new_tokens=7)
    assert (cached.last_reuse.stored_tokens, replies) == (48, [7])
