"""What `ucmctl proxy` relays between a client and one small HTTP server."""

import contextlib
import gzip
import http.client
import json
import socket
import sys
import threading

import pytest

from support.daemon import eventually, run
from support.proxy import CHAT, Backend, Proxy, chat

LIMIT = 1 << 20


def test_a_request_and_its_reply_pass_unchanged(proxy, backend):
    body, packed = b'{ "prompt" : "caf\\u00e9",  "seed": 1e400}', gzip.compress(b"an answer")
    headers = [("Content-Encoding", "gzip"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    backend.answer = lambda exchange: exchange.reply(packed, headers=headers)
    path = "/v1/a%2Fb?c=%20&c=+"
    for _ in range(2):  # The second would carry the first one's cookies.
        reply = proxy.send(body, path, {"Authorization": "Bearer k", "TE": "gzip"}).getresponse()
        assert (reply.status, reply.read()) == (200, packed)
    assert [each for each in reply.getheaders() if each in headers] == headers
    method, target, received, content = backend.received[-1]
    assert (method, target, content) == ("POST", path, body)
    assert dict(received) == {
        "Host": backend.url.removeprefix("http://"),
        "Accept-Encoding": "identity",
        "Authorization": "Bearer k",
        "Content-Type": "application/json",
        "Content-Length": str(len(body)),
    }


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_requests_with_no_body_pass(proxy, backend, method):
    assert proxy.ask(None, "/v1/models", method=method) == (200, {"from": backend.url})
    assert backend.received[0][:2] == (method, "/v1/models")


@pytest.mark.parametrize(
    "body",
    [b"", b"[1]", b'{"prompt": ', b'{"\xff": 1}', b'{"prompt":' + b"[" * 500_000, b'{"model": 7}'],
    ids=["empty", "list", "cut", "not-utf8", "deep", "number"],
)
def test_it_is_for_the_engine_to_judge_a_body(proxy, backend, body):
    assert proxy.ask(body)[0] == 200
    assert backend.received[0][-1] == body


@pytest.mark.parametrize("status", [307, 400, 401, 429, 500, 503])
def test_an_engines_error_is_passed_on_and_not_retried(proxy, backend, status):
    headers = [("Retry-After", "3"), ("Location", "/v1/elsewhere")]
    backend.answer = lambda exchange: exchange.reply(b"why not", status, headers)
    reply = proxy.send(chat("a")).getresponse()
    assert (reply.status, reply.read(), reply.headers["Retry-After"]) == (status, b"why not", "3")
    assert len(backend.received) == 1


def test_each_event_reaches_the_client_before_the_next_is_sent(proxy, backend):
    read = threading.Semaphore(0)

    def answer(exchange):
        exchange.begin_stream()
        for number in range(3):
            exchange.stream(b"data: %d\n" % number)
            assert read.acquire(timeout=10)
        exchange.stream(b"")

    backend.answer = answer
    reply = proxy.send(chat("a")).getresponse()
    assert reply.headers["Content-Type"] == "text/event-stream"
    for number in range(3):
        assert reply.readline() == b"data: %d\n" % number
        read.release()
    assert reply.read() == b""


@pytest.mark.parametrize(
    ("method", "raw", "expected"),
    [
        ("POST", b"HTTP/1.0 200 OK\r\n\r\nto the end", (200, b"to the end")),
        (
            "POST",
            b"HTTP/1.1 103 Hints\r\nLink: a\r\n\r\nHTTP/1.0 201 OK\r\n\r\nreal",
            (201, b"real"),
        ),
        ("POST", b"HTTP/1.0 204 No Content\r\n\r\n", (204, b"")),
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", (200, b"")),
    ],
)
def test_every_way_to_end_a_reply_is_understood(proxy, backend, method, raw, expected):
    backend.answer = lambda exchange: (exchange.wfile.write(raw), exchange.drop())
    reply = proxy.send(None, method=method).getresponse()
    assert (reply.status, reply.read(), reply.headers["Link"]) == (*expected, None)


def test_a_reply_that_is_not_http_is_named(proxy, backend):
    backend.answer = lambda exchange: exchange.wfile.write(b"-ERR unknown command\r\n")
    status, reply = proxy.ask(chat("a"))
    assert status == 502
    assert reply["error"]["message"].endswith(f"{backend.url}: its reply is not HTTP")


def test_connections_are_reused_but_not_one_that_the_engine_closed(proxy, backend):
    backend.answer = lambda exchange: exchange.reply({"port": exchange.client_address[1]})
    assert len({proxy.ask({})[1]["port"] for _ in range(20)}) < 5  # A check may borrow one.
    backend.close_connections()
    proxy.health()  # By its answer, the proxy has seen them close.
    assert proxy.ask({})[0] == 200


def test_a_client_that_does_not_read_slows_the_engine(proxy, backend):
    sent = []

    def answer(exchange):
        exchange.begin_stream()
        exchange.connection.settimeout(0.5)
        with contextlib.suppress(TimeoutError):
            while len(sent) < 256:
                exchange.stream(bytes(1 << 20))
                sent.append(1)
        exchange.drop()
        done.set()

    backend.answer, done = answer, threading.Event()
    with contextlib.closing(proxy.send({})):
        assert done.wait(60)
    assert len(sent) < 64  # The kernel's buffers take a few.


def test_an_engine_behind_tls_is_served_only_if_its_certificate_is_trusted(
    directory, cleanups, monkeypatch
):
    certificate = directory / "engine.pem"
    run(
        [
            *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=engine"),
            *(
                "-addext",
                "subjectAltName=IP:127.0.0.1",
                "-keyout",
                certificate,
                "-out",
                certificate,
            ),
        ],
        check=True,
    )
    backend = cleanups.enter_context(Backend(certificate=certificate))
    with Proxy("--engine", backend.url) as proxy:
        assert "certificate verify failed" in proxy.ask({})[1]["error"]["message"]
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with Proxy("--engine", f"{backend.url}/models/a/v1") as proxy:
        assert proxy.ask({}) == (200, {"from": backend.url})
    assert backend.received[-1][1] == f"/models/a{CHAT}"


def test_a_large_reply_arrives_whole(proxy, backend):
    body = bytes(range(256)) * (1 << 15)
    backend.answer = lambda exchange: exchange.reply(body)
    assert proxy.send(chat("a")).getresponse().read() == body


@pytest.mark.parametrize("streaming", [False, True])
def test_a_clients_disconnect_reaches_a_silent_engine(proxy, backend, streaming):
    def answer(exchange):
        if streaming:
            exchange.begin_stream()
            exchange.stream(b"data: 1\n")
        exchange.wait_for_hang_up()

    backend.answer = answer
    connection = proxy.send(chat("a"))
    eventually(lambda: backend.received)
    if streaming:
        assert connection.getresponse().readline() == b"data: 1\n"
    assert backend.hang_ups == 0
    connection.close()
    eventually(lambda: backend.hang_ups == 1)


def test_a_reply_that_the_engine_cuts_short_does_not_look_whole(proxy, backend):
    read = threading.Event()

    def answer(exchange):
        exchange.begin_stream()
        exchange.stream(b"data: 1\n")
        read.wait(10)
        exchange.drop()

    backend.answer = answer
    reply = proxy.send(chat("a")).getresponse()
    assert reply.readline() == b"data: 1\n"
    read.set()
    with pytest.raises(http.client.IncompleteRead):
        reply.read()


@pytest.mark.parametrize(
    "start",
    [
        b"Content-Length: 1000000000000\r\n\r\n",
        b"Content-Length: %d\r\nExpect: 100-continue\r\n\r\n" % (LIMIT + 1),
        b"Transfer-Encoding: chunked\r\n\r\nffffffff\r\n" + bytes(LIMIT + 1),
    ],
    ids=["declared", "expecting", "chunked"],
)
def test_a_body_past_the_limit_is_refused_before_it_has_been_sent(proxy, backend, start):
    with socket.create_connection(("127.0.0.1", proxy.port), 10) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + start)
        assert client.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
        reply = http.client.HTTPResponse(client)
        reply.begin()
        assert "over the limit of 1 MiB; see --max-body" in json.load(reply)["error"]["message"]
    assert not backend.received


def test_the_limit_is_exact_and_a_client_that_sends_everything_sees_the_refusal(proxy):
    statuses = [proxy.ask(bytes(size))[0] for size in (LIMIT, LIMIT + 1, 20 * LIMIT)]
    assert statuses == [200, 413, 413]


def test_an_upload_that_stalls_is_given_up(backend):
    script = (
        "import ucmd.proxy.relay as relay; relay._STALL_SECONDS = 0.1; import ucmd.ctl.__main__"
    )
    with Proxy("--engine", backend.url, ucmctl=[sys.executable, "-c", script]) as proxy:
        status, reply = proxy.ask(b"{", headers={"Content-Length": "2"})
    assert (status, backend.received) == (400, [])
    assert "stalled for 0.1 s" in reply["error"]["message"]


def test_a_client_that_asks_is_told_to_continue(proxy, backend):
    with socket.create_connection(("127.0.0.1", proxy.port), 10) as client:
        client.sendall(b"POST /v1/x HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n")
        client.sendall(b"Transfer-Encoding: chunked\r\n\r\n")
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"2\r\n{}\r\n0\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 200"
    assert backend.received[0][-1] == b"{}"


@pytest.mark.parametrize(
    "rest", [b"Authorization: secret\0\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\nsecret\r\n"]
)
def test_a_malformed_request_is_refused_and_not_logged(proxy, backend, rest):
    with socket.create_connection(("127.0.0.1", proxy.port), 10) as client:
        client.sendall(b"POST /v1/x HTTP/1.1\r\nHost: x\r\n" + rest)
        assert client.recv(12).endswith(b" 400")
    assert "secret" not in proxy.log()


@pytest.mark.parametrize(
    "path", ["/reset_prefix_cache", "/tokenize", "/v1/../sleep", "/v1/%2e%2e/sleep"]
)
def test_an_engines_other_paths_are_not_served(proxy, backend, path):
    assert proxy.ask({}, path)[0] == 404
    assert not backend.received


def test_headers_that_connection_names_stay_on_their_hop(proxy, backend):
    own = {"Connection": "keep-alive, X-Hop", "x-hop": "1", "X-Kept": "1"}
    backend.answer = lambda exchange: exchange.reply({}, headers=own.items())
    reply = proxy.send({}, headers=own).getresponse()
    for headers in (reply.headers, backend.received[0][2]):
        assert (headers["X-Hop"], headers["X-Kept"]) == (None, "1")


@pytest.mark.parametrize("name", [b"kv_transfer_params", rb"kv\u005ftransfer_params"])
def test_a_clients_own_transfer_parameters_reach_no_engine(proxy, backend, name):
    assert proxy.ask(b'{"%s": {"ucmd": "a:1:b:7"}, "prompt": "x"}' % name)[0] == 200
    assert backend.last_json() == {"prompt": "x"}


def test_tokenize_is_served_on_request_and_opens_nothing_else(backend):
    with Proxy("--engine", backend.url, "--tokenize") as proxy:
        paths = "/tokenize", "/detokenize", "/tokenize/../sleep", "/sleep"
        assert [proxy.ask({}, path)[0] for path in paths] == [200, 200, 404, 404]
