"""How `ucmctl proxy` chooses among engines that are busy, dead or frozen."""

import http.client
import json
import sys
from collections import Counter

import pytest

from support.daemon import eventually
from support.proxy import CHAT, Backend, Exchange, Proxy, chat


def test_conversations_spread_out_and_stay_until_their_engine_is_too_busy(start_fleet):
    proxy, backends = start_fleet(3)
    homes = {topic: proxy.ask(chat(topic))[1]["from"] for topic in range(9)}
    assert Counter(homes.values()) == {backend.url: 3 for backend in backends}
    for topic in (8, 8, 1, 4, 0, 7, 5):
        assert proxy.ask(chat(topic, turns=3))[1]["from"] == homes[topic]

    for backend in backends:
        backend.reset()
        backend.answer = Exchange.wait_for_hang_up
    for _ in range(120):
        proxy.send(chat(0))
    eventually(lambda: sum(len(backend.received) for backend in backends) == 120)
    assert max(len(backend.received) for backend in backends) <= 1.25 * 40 + 5


def test_a_dead_engine_is_passed_over_and_rejoins(start_fleet, cleanups):
    proxy, (first, second) = start_fleet(2)
    first.kill()
    assert [proxy.ask(chat(topic)) for topic in "ab"] == [(200, {"from": second.url})] * 2
    assert proxy.log().count(f"{first.url} is set aside") == 1

    second.kill()
    status, reply = proxy.ask(chat("a"), f"{CHAT}?key=secret")
    assert status == 502
    assert reply["error"]["message"].startswith("no engine answered; http://127.0.0.1:")
    assert proxy.ask(None, "/health", method="GET")[0] == 503
    assert "secret" not in proxy.log()

    cleanups.enter_context(Backend(first.server_port))
    assert proxy.ask(chat("a")) == (200, {"from": first.url})  # Before any check has seen it.
    proxy.wait_until(True, False)


def test_an_unhealthy_engine_gets_nothing_and_no_request_brings_down_every_engine(start_fleet):
    proxy, backends = start_fleet(4)
    backends[0].health = 503
    backends[1].health = 404
    proxy.wait_until(False, True, True, True)
    for backend in backends:
        backend.answer = Exchange.drop
    assert proxy.ask(chat("a"))[0] == 502
    assert [len(backend.received) for backend in backends] == [0, 1, 1, 0]


def test_only_what_is_safe_to_repeat_goes_to_a_second_engine(start_fleet):
    proxy, backends = start_fleet(2)
    for path, body, method, copies in [
        (CHAT, {}, "POST", 2),
        ("/v1/models", None, "GET", 4),  # aiohttp tries each engine twice with a GET.
        ("/v1/responses", {"store": False}, "POST", 2),
        ("/v1/responses", {}, "POST", 1),
        (CHAT, {"store": True}, "POST", 1),
        ("/v1/load_lora_adapter", {}, "POST", 1),
    ]:
        for backend in backends:
            backend.reset()
            backend.answer = Exchange.drop
        assert proxy.ask(body, path, method=method)[0] == 502
        assert sum(len(backend.received) for backend in backends) == copies, path


def test_a_stored_response_is_found_on_whichever_engine_has_it(start_fleet):
    proxy, backends = start_fleet(3)
    for home in backends:
        for backend in backends:
            backend.reset()
            if backend is not home:
                backend.answer = lambda exchange: exchange.reply({}, 404)
        found = 200, {"from": home.url}
        assert proxy.ask({"previous_response_id": "resp_1"}, "/v1/responses") == found
        assert proxy.ask(None, "/v1/responses/resp_1", method="GET") == found
    home.answer = backends[0].answer
    assert proxy.ask({"previous_response_id": "resp_2"}, "/v1/responses")[0] == 404


def test_no_request_hangs_on_a_frozen_engine(cleanups):
    frozen, other = (cleanups.enter_context(Backend()) for _ in range(2))
    script = "import ucmd.proxy.pool as p; p._LONGEST_CHECK_SECONDS = 2; import ucmd.ctl.__main__"
    flags = f"--engine={frozen.url}", f"--engine={other.url}"
    proxy = cleanups.enter_context(Proxy(*flags, ucmctl=[sys.executable, "-c", script]))
    other.health = 503
    proxy.wait_until(True, False)

    def answer(exchange):
        if b"stream" in exchange.body:
            exchange.begin_stream()
            exchange.stream(b"data: 1\n")
        exchange.wait_for_hang_up()

    frozen.answer = answer
    requests = ({}, CHAT), ({}, "/v1/responses"), ({"stream": True}, CHAT)
    waiting, storing, streaming = (proxy.send(*each) for each in requests)
    eventually(lambda: len(frozen.received) == 3)
    other.health, frozen.health = 200, None
    assert json.load(waiting.getresponse()) == {"from": other.url}
    assert storing.getresponse().status == 502
    with pytest.raises(http.client.IncompleteRead):
        streaming.getresponse().read()
    eventually(lambda: frozen.hang_ups >= 3)
