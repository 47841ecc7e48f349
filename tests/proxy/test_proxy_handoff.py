"""The proxy's half of the hand-off. tests/engines/vllm/test_handoff.py has real engines."""

import json

import pytest

from support.daemon import eventually
from support.proxy import Backend, Exchange, Proxy

PARAMS = {"do_remote_prefill": True, "hold": (1 << 62) + 1}
ASKING = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "é" * 500}], "cache_salt": "s"}
ABOUT_THE_REPLY = {
    "max_completion_tokens": 99,
    "min_tokens": 9,
    "n": 2,
    "stream": True,
    "stream_options": {"include_usage": True},
}


def hand_over(exchange):
    exchange.reply({"choices": [], "kv_transfer_params": PARAMS})


def cut_short(exchange):
    exchange.begin_stream()
    exchange.drop()


@pytest.fixture(scope="module")
def shared():
    with (
        Backend() as prefill,
        Backend() as decoder,
        Proxy("--prefill", prefill.url, "--decode", decoder.url) as proxy,
    ):
        yield proxy, prefill, decoder


@pytest.fixture
def parts(shared):
    proxy, prefill, decoder = shared
    prefill.reset()
    decoder.reset()
    prefill.answer = hand_over
    proxy.wait_until(True, role="prefill")
    return shared


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions?version=1"])
def test_the_decoder_gets_the_request_and_what_the_prefill_engine_said(parts, path):
    proxy, prefill, decoder = parts
    headers = {"Authorization": "Bearer k", "Accept-Encoding": "gzip"}
    assert proxy.ask(REQUEST | ABOUT_THE_REPLY, path, headers) == (200, {"from": decoder.url})
    assert prefill.last_json() == REQUEST | ASKING
    assert decoder.last_json() == REQUEST | ABOUT_THE_REPLY | {"kv_transfer_params": PARAMS}
    for backend, encoding in ((prefill, None), (decoder, "gzip")):
        ((_, target, received, _),) = backend.received
        assert target == path
        assert (received["Authorization"], received["Accept-Encoding"]) == ("Bearer k", encoding)


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (lambda exchange: exchange.reply({"kv_transfer_params": None}), "nothing_saved"),
        (lambda exchange: exchange.reply(b"<html>"), "nothing_saved"),
        (lambda exchange: exchange.reply({"kv_transfer_params": PARAMS}, 500), "refused"),
        (cut_short, "no_engine"),
        (Exchange.drop, "no_engine"),
    ],
    ids=["null", "not-json", "error", "cut-short", "dropped"],
)
def test_the_decoder_does_it_all_when_the_prefill_fails(parts, answer, outcome):
    proxy, prefill, decoder = parts
    prefill.answer = answer
    before = proxy.health()["handoffs"]
    assert proxy.ask(REQUEST) == (200, {"from": decoder.url})
    assert decoder.received[0][-1] == json.dumps(REQUEST).encode()
    assert proxy.health()["handoffs"] == before | {outcome: before[outcome] + 1}


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (REQUEST, "/v1/embeddings"),
        (REQUEST | {"prompt_logprobs": 0}, "/v1/completions"),
        (REQUEST | {"echo": True, "logprobs": 1}, "/v1/completions"),
        (b"not JSON", "/v1/completions"),
    ],
)
def test_what_cannot_gain_goes_straight_to_the_decoder(parts, body, path):
    proxy, prefill, decoder = parts
    assert proxy.ask(body, path) == (200, {"from": decoder.url})
    assert not prefill.received


def test_a_disconnect_during_the_prefill_ends_it_and_spares_the_decoder(parts):
    proxy, prefill, decoder = parts
    prefill.answer = Exchange.wait_for_hang_up
    connection = proxy.send(REQUEST)
    eventually(lambda: prefill.received)
    connection.close()
    eventually(lambda: prefill.hang_ups == 1)
    assert proxy.health()["prefill"][0]["in_flight"] == 0
    assert not decoder.received


def test_prefill_engines_that_die_or_hang_fail_no_request(cleanups):
    first, second, decoder = (cleanups.enter_context(Backend()) for _ in range(3))
    flags = [f"--prefill={first.url},{second.url}", f"--decode={decoder.url}"]
    proxy = cleanups.enter_context(Proxy(*flags, "--prefill-timeout=1"))
    first.answer, second.answer = Exchange.drop, hand_over
    assert proxy.ask(REQUEST)[0] == 200
    assert (len(first.received), decoder.last_json()["kv_transfer_params"]) == (1, PARAMS)

    first.kill()
    second.answer = Exchange.wait_for_hang_up
    assert proxy.ask(REQUEST)[0] == 200
    eventually(lambda: second.hang_ups == 1)

    second.kill()
    assert [proxy.ask(REQUEST)[0] for _ in range(2)] == [200, 200]
    counts = {"handed_off": 1, "timed_out": 1, "no_engine": 2, "refused": 0, "nothing_saved": 0}
    assert proxy.health()["handoffs"] == counts
    assert proxy.log().count("no prefill engine answered") == 1
