"""The transformers shim, against a real daemon."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers

from support.daemon import eventually
from support.tiny_model import (
    TOLERANCE,
    YARN,
    OnPut,
    check_two_processes,
    checked,
    distance,
    generate,
    logits,
    prompt,
    store_zeros,
    tiny_model,
)
from ucmd import Client, KVCache, Transfer
from ucmd.engine_shims.transformers import CachedModel, Reuse
from ucmd.engine_shims.transformers.cache import CACHE_ARGUMENT

pytestmark = pytest.mark.usefixtures("one_thread")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def cached(client):
    return CachedModel(tiny_model(), client)


def load_smollm2():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


def reuse_smollm2(pipe, socket):
    with Client(socket, required=True) as client:
        cached = CachedModel(load_smollm2(), client)
        control = logits(generate(cached, prompt(1024 + 16), 1, salt="zeroed"))
        warm = logits(generate(cached, prompt(1024 + 16), 1))
    return cached.last_reuse, warm, control


def test_smollm2_continues_in_a_process_that_never_saw_the_prompt(start_daemon, start_child):
    daemon, model = start_daemon(dram="512M"), load_smollm2()
    with Client(daemon.socket, required=True) as client:
        generate(CachedModel(model, client), prompt(1024), 1)
        store_zeros(model, client, prompt(1024), "zeroed")
    cold = logits(generate(model, prompt(1024 + 16), 1))
    reuse, warm, control = start_child(reuse_smollm2, daemon.socket).receive()
    assert reuse == Reuse(loaded_tokens=1024, stored_tokens=16)
    assert distance(warm, cold) < TOLERANCE
    assert distance(control, cold) > 1


def test_two_processes_share_a_model_built_from_a_config():
    check_two_processes("cpu")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attn_implementation": "eager"}),
        ("llama", {"rope_parameters": YARN}),
        ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
        ("gpt2", {}),
        ("bloom", {}),
    ],
)
def test_other_architectures_continue_from_a_prefix(client, kind, changes):
    cached = CachedModel(tiny_model(kind, **changes), client)
    assert checked(cached, prompt(50)) == Reuse(0, 48)
    assert checked(cached, prompt(70)) == Reuse(48, 16)


def test_only_the_rest_of_the_prompt_is_computed_and_always_its_last_token(cached):
    computed = []
    cached.model.register_forward_hook(
        lambda _, args, kwargs, output: computed.append(kwargs["input_ids"].shape[1]),
        with_kwargs=True,
    )
    for length in (64, 64, 70, 32, 5, 1):
        generate(cached, prompt(length), 1)
    assert computed == [64, 1, 6, 1, 5, 1]
    assert checked(cached, prompt(64)) == Reuse(63, 0)


def test_the_next_turn_reuses_the_generated_tokens(cached, monkeypatch):
    hints, store = [], KVCache.store
    monkeypatch.setattr(KVCache, "store", lambda *a, **k: hints.append(k) or store(*a, **k))
    first_turn = cached.generate(prompt(40), max_new_tokens=40, do_sample=True, task="chat")
    assert cached.last_reuse == Reuse(0, 64)  # The 80th token has no keys yet.
    assert hints[-1] == {"task": "chat", "decoded": 2}
    second_turn = torch.cat([first_turn, prompt(10, seed=1)], dim=1)
    assert checked(cached, second_turn, do_sample=True) == Reuse(64, 16)


def test_it_takes_a_tokenizers_output_and_a_generation_config(cached):
    inputs = {"input_ids": prompt(40), "attention_mask": torch.ones(1, 40, dtype=torch.long)}
    config = transformers.GenerationConfig(max_new_tokens=3, repetition_penalty=1.5)
    plain = cached.model.generate(**inputs, generation_config=config)
    for loaded in (0, 32):
        with torch.inference_mode():
            assert torch.equal(cached.generate(**inputs, generation_config=config), plain)
        assert cached.last_reuse.loaded_tokens == loaded


def test_a_returned_cache_survives_later_requests_and_can_be_continued(cached):
    for seed in (0, 1):
        generate(cached, prompt(40, seed))
    cache = generate(cached, prompt(40), 1)[CACHE_ARGUMENT]
    assert checked(cached, prompt(40, seed=1)).loaded_tokens == 32
    mask = torch.ones(1, 50, dtype=torch.long)
    ours = generate(cached.model, prompt(50), attention_mask=mask, **{CACHE_ARGUMENT: cache})
    assert distance(logits(ours), logits(generate(cached.model, prompt(50)))) < TOLERANCE


def test_threads_share_one_cached_model(cached):
    def twice(seed):
        return [checked(cached, prompt(20 + 16 * seed, seed)) for _ in range(2)]

    with ThreadPoolExecutor(4) as pool:
        reuses = list(pool.map(twice, range(8)))
    assert reuses == [[Reuse(0, n), Reuse(n, 0)] for n in range(16, 129, 16)]


def test_a_prefix_longer_than_the_arena_hits_in_part(start_daemon):
    with Client(start_daemon(dram="2M").socket) as client:
        cached = CachedModel(tiny_model(head_dim=512), client)
        stored = checked(cached, prompt(400)).stored_tokens
        assert 0 < stored < 400
        assert checked(cached, prompt(400)).loaded_tokens == stored


def test_salts_share_nothing(cached):
    loaded = [checked(cached, prompt(40), salt=s).loaded_tokens for s in ("a", "b", None, "a")]
    assert loaded == [0, 0, 0, 32]


def own_cache(model):
    return {CACHE_ARGUMENT: transformers.DynamicCache(config=model.config)}


UNSERVED_CALLS = {
    "other than on its left": lambda model: {"attention_mask": (torch.arange(40) != 2)[None]},
    "has padding": lambda model: {"pad_token_id": int(prompt(40)[0, 5])},
    "assisted": lambda model: {"prompt_lookup_num_tokens": 2},
    "inputs_embeds": lambda model: {"inputs_embeds": model.model.embed_tokens(prompt(40, 1))},
    "position_ids": lambda model: {"position_ids": 2 * torch.arange(40)[None]},
    CACHE_ARGUMENT: own_cache,
    "cache_implementation": lambda model: {"cache_implementation": "static"},
    "prefill_chunk_size": lambda model: {"prefill_chunk_size": 8},
    "use_cache": lambda model: {"use_cache": False},
    "output_hidden_states": lambda model: {"output_hidden_states": True},
}


def test_calls_that_cannot_be_served_give_the_ordinary_result(cached, client, daemon, caplog):
    store_zeros(cached.model, client, prompt(32), None)
    for reason, make in UNSERVED_CALLS.items():
        outputs = []
        for model in (cached, cached.model, cached):
            options = make(cached.model)
            outputs.append(generate(model, options.pop("inputs", prompt(40)), 12, **options))
        assert distance(logits(outputs[0]), logits(outputs[1])) == 0, reason
        assert reason in cached.last_reuse.bypassed
        assert caplog.text.count(f"{cached.last_reuse.bypassed}\n") == 1
    assert daemon.dram()["blocks"] == 2
    assert checked(cached, prompt(40, seed=2)) == Reuse(0, 32)


def test_it_stands_wherever_the_model_did(cached):
    model, ids = cached.model, prompt(40)
    assert (cached.config, cached.device) == (model.config, model.device)
    assert cached.to("cpu").eval() is cached
    assert torch.equal(cached(ids).logits, model(ids).logits)
    cached.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    assert cached.generate(ids).shape == model.generate(ids).shape == (1, 43)

    words = {f"w{number}": number for number in range(model.config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    ours, theirs = (
        transformers.pipeline("text-generation", model=each, tokenizer=tokenizer)(
            tokenizer.decode(ids[0]), max_new_tokens=5, do_sample=False
        )
        for each in (cached, model)
    )
    assert ours == theirs
    assert cached.last_reuse.loaded_tokens == 32


def test_its_generate_can_replace_the_models_own(cached, client):
    model, ids = cached.model, prompt(40)
    plain = generate(model, ids)
    for wrapper in (cached, CachedModel(model, client)):
        model.generate = wrapper.generate
        for options in ({}, {}, {"use_cache": False}):
            assert torch.equal(generate(model, ids, **options).sequences, plain.sequences)
        generate(model, ids)
        assert wrapper.last_reuse.loaded_tokens == 32


def steered():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output + 1)
    return model


def patched():
    model = tiny_model()
    model.model.layers[0].mlp.forward = lambda states: states
    return model


def with_unused_buffer(buffer):
    model = tiny_model()
    model.model.register_buffer("unused", buffer)
    return model


def encoder_decoder():
    config = transformers.T5Config(
        vocab_size=256, d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def multimodal():
    vision = transformers.CLIPVisionConfig(hidden_size=24, num_hidden_layers=1, image_size=32)
    config = transformers.LlavaConfig(text_config=tiny_model().config, vision_config=vision)
    return transformers.LlavaForConditionalGeneration(config).eval()


UNSERVED_MODELS = {
    "a state of its own": lambda: tiny_model("rwkv"),
    "encoder-decoder": encoder_decoder,
    "multimodal": multimodal,
    "not causal": lambda: tiny_model(is_causal=False),
    "training mode": lambda: tiny_model(attention_dropout=0.5).train(),
    "forward hook": steered,
    "replaced forward": patched,
    "cpu and meta": lambda: with_unused_buffer(torch.empty(1, device="meta")),
    "sparse": lambda: with_unused_buffer(torch.eye(2).to_sparse()),
}


def test_models_that_cannot_be_served_give_the_ordinary_result(client, daemon):
    for reason, make in UNSERVED_MODELS.items():
        assert reason in checked(CachedModel(make(), client), prompt(40), tolerance=0).bypassed
    assert daemon.dram()["blocks"] == 0


def test_with_no_daemon_it_generates_and_later_it_caches(directory, start_daemon, monkeypatch):
    monkeypatch.setenv("UCM_SOCKET", str(directory / "late.sock"))
    with CachedModel(tiny_model()) as cached:
        assert checked(cached, prompt(40), tolerance=0) == Reuse(0, 0)
        daemon = start_daemon(socket=directory / "late.sock")
        eventually(lambda: checked(cached, prompt(40)) == Reuse(32, 0))
    eventually(lambda: not daemon.stats()["clients"])


def test_a_daemon_killed_between_lookup_and_load_costs_only_the_hit(cached, daemon, monkeypatch):
    checked(cached, prompt(40))
    load = KVCache.load

    def kill_then_load(*arguments, **options):
        daemon.end(signal.SIGKILL)
        return load(*arguments, **options)

    monkeypatch.setattr(KVCache, "load", kill_then_load)
    assert checked(cached, prompt(60), tolerance=0) == Reuse(0, 0)


def test_a_layer_is_computed_before_the_next_is_waited_for(cached, daemon, monkeypatch):
    """The daemon dies as the first layer is waited for, which is too late to matter."""
    checked(cached, prompt(40))
    events, wait_layer = [], Transfer.wait_layer

    def record(transfer, index):
        assert transfer.wait_granted()
        if index == 1:
            daemon.end(signal.SIGKILL)
        events.append(index)
        return wait_layer(transfer, index)

    class Watch(torch.overrides.TorchFunctionMode):
        """Sees the first layer's last step. A forward hook would make the shim bypass the cache."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1] is last_weight:
                events.append("computed")
            return function(*args, **kwargs or {})

    last_weight = cached.model.model.layers[0].mlp.down_proj.weight
    monkeypatch.setattr(Transfer, "wait_layer", record)
    with Watch():
        assert checked(cached, prompt(60)) == Reuse(32, 0)
    assert events[events.index(0) :][:4] == [0, 1, "computed", 2]


def test_a_layer_that_fails_to_arrive_is_never_used(cached, monkeypatch):
    """Only a GPU's failure can do this."""
    checked(cached, prompt(40))
    wait_layer = Transfer.wait_layer
    monkeypatch.setattr(Transfer, "wait_layer", lambda it, at: wait_layer(it, at) * (at < 2))
    assert checked(cached, prompt(60), tolerance=0).bypassed


def test_a_load_that_falls_short_is_used_as_far_as_it_got(cached, monkeypatch):
    checked(cached, prompt(70))
    load = KVCache.load
    monkeypatch.setattr(KVCache, "load", lambda kv, keys, ids, **_: load(kv, keys[:1], ids[0][:1]))
    assert checked(cached, prompt(70)).loaded_tokens == 16


def test_a_daemon_killed_while_generating_costs_only_the_store(cached, daemon):
    checked(cached, prompt(40))
    ours = generate(cached, prompt(60), streamer=OnPut(lambda: daemon.end(signal.SIGKILL)))
    assert cached.last_reuse == Reuse(32, 0)
    assert distance(logits(ours), logits(generate(cached.model, prompt(60)))) < TOLERANCE


def test_bad_arguments_are_refused_before_any_work(cached):
    never = OnPut(lambda: pytest.fail("it generated"))
    with pytest.raises(TypeError, match="model that can generate, not str"):
        CachedModel("gpt2")
    with pytest.raises(TypeError, match="Client, not str"):
        CachedModel(cached.model, "ucmd.sock")
    with pytest.raises(ValueError, match="block_tokens must be at least 1"):
        CachedModel(cached.model, block_tokens=0)
    with pytest.raises(TypeError, match="salt must be str or bytes"):
        generate(cached, prompt(40), salt=1, streamer=never)
    with pytest.raises(ValueError, match="task label has at most"):
        generate(cached, prompt(40), task="x" * 1000, streamer=never)
