"""Prefill offload, against a real daemon."""

import pytest

from beyond.helpers import LiveTensors, exact, kv_bytes
from support.tiny_model import checked, generate, prompt, tiny_model
from ucmd.engine_shims.transformers import CachedModel, Offload, Reuse
from ucmd.ipc.wire import control


@pytest.mark.parametrize("tokens", [1, 15, 16, 17, 300])
def test_it_is_exact(cached, tokens):
    assert exact(cached, prompt(tokens), Offload(), 20) == Reuse(0, (tokens + 19) // 16 * 16)


@pytest.mark.parametrize("budget", [110_000, "0.13M", "1 GiB"])
def test_it_is_exact_with_some_layers_kept(client, budget):
    cached = CachedModel(tiny_model(num_hidden_layers=5), client)
    assert exact(cached, prompt(100), Offload(budget), 15).loaded_tokens == 0
    assert exact(cached, prompt(100), Offload(budget), 15).loaded_tokens == 96


def test_a_later_prompt_loads_the_prefix(cached):
    exact(cached, prompt(100), Offload(), 20)
    assert exact(cached, prompt(400), Offload()) == Reuse(96, 304)
    assert exact(cached, prompt(96), Offload()).loaded_tokens == 80
    assert exact(cached, prompt(96), Offload(), salt="other").loaded_tokens == 0
    assert checked(cached, prompt(96)).loaded_tokens == 0


def test_the_kv_rests_in_the_daemon_and_the_budget_holds(client, shared_socket):
    model = tiny_model(num_hidden_layers=12, num_key_value_heads=4)
    cached, ids, whole = CachedModel(model, client), prompt(240), kv_bytes(model, 240)
    generate(cached, ids[:, :1], 1, technique=Offload())
    for budget in (whole // 3, whole * 2 // 3):
        resident = []

        def measure(ids, scores, resident=resident):
            resident.append(live.now - 8 * ids.nbytes - 8 * scores.nbytes)
            return scores

        with LiveTensors() as live:
            generate(cached, ids, 2, technique=Offload(budget), logits_processor=[measure])
        assert budget - whole / 6 < min(resident) <= max(resident) <= budget
    dram = control.ask(shared_socket, "stats")["dram"]
    assert (dram["used_bytes"], dram["held_bytes"]) == (whole, 0)


def test_the_prefill_never_has_a_quarter_of_the_kv(client):
    model = tiny_model(num_hidden_layers=30, num_key_value_heads=4, head_dim=32)
    cached = CachedModel(model, client)
    generate(cached, prompt(1), 1, technique=Offload())
    with LiveTensors() as live:
        generate(cached, prompt(512), 1, technique=Offload())
    assert kv_bytes(model, 512) / 15 < live.peak < kv_bytes(model, 512) / 4


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("lots", "not a size"),
        (-1, "not a size"),
        ("8K", r"8 KiB is too small for 104 tokens of prompt and reply, which need 73728 bytes"),
    ],
)
def test_bad_settings_are_named(cached, budget, message):
    with pytest.raises(ValueError, match=message):
        generate(cached, prompt(100), technique=Offload(budget))
