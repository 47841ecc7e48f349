"""Engines come and go while `ucmctl proxy` runs."""

import http.client
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from support.daemon import UCMCTL, eventually
from support.host import after, as_root
from support.proxy import Backend, Proxy
from ucmd.ctl.main import app
from ucmd.proxy.addresses import read_hosts


def listed(proxy):
    return {engine["url"]: engine["draining"] for engine in proxy.health()["engines"]}


def metrics(proxy):
    text = proxy.send(None, "/metrics", method="GET").getresponse().read().decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {(each.name, *each.labels.values()): each.value for each in samples}


def test_no_request_fails_while_an_engine_is_drained_and_another_added(directory, cleanups):
    old, staying, new = (cleanups.enter_context(Backend()) for _ in range(3))
    (file := directory / "engines").write_text(f"{old.url}\n")
    proxy = cleanups.enter_context(Proxy("--engine-file", file))
    may_end, stop = threading.Event(), threading.Event()

    def answer(exchange):
        exchange.begin_stream()
        exchange.stream(b'{"a":')
        may_end.wait(60) if b"long" in exchange.body else time.sleep(0.01)
        exchange.stream(b"1}")
        exchange.stream(b"")

    def load(number):
        replies = []
        while len(replies) < 5000 and not stop.is_set():
            replies.append(proxy.ask({"prompt": f"{number} {len(replies)}"}))
        return replies

    old.answer = staying.answer = new.answer = answer
    with ThreadPoolExecutor(5) as threads:
        try:
            long = threads.submit(proxy.ask, {"prompt": "long"})
            eventually(lambda: old.received)
            loads = [threads.submit(load, number) for number in range(4)]
            file.write_text(f"{staying.url}\n")
            eventually(lambda: listed(proxy) == {old.url: True, staying.url: False})
            eventually(lambda: proxy.health()["engines"][0]["in_flight"] == 1)
            served = len(old.received)
            file.write_text(f"{staying.url}\n{new.url}\n")
            eventually(lambda: len(new.received) > 10)
            may_end.set()
            eventually(lambda: old.url not in listed(proxy))
            old.kill()
        finally:
            may_end.set()
            stop.set()
    replies = [long.result(), *(reply for each in loads for reply in each.result())]
    assert replies == [(200, {"a": 1})] * len(replies)
    assert len(old.received) == served
    assert metrics(proxy)["ucmd_proxy_replies_total", "200"] == len(replies)


def test_a_bad_or_empty_file_changes_nothing_and_says_why(directory, cleanups):
    backend = cleanups.enter_context(Backend())
    (file := directory / "engines").write_text(backend.url)
    proxy = cleanups.enter_context(Proxy("--engine-file", file, "--engine", "127.0.0.1:1"))
    for text, message in (
        ("a:1\nftp://b", "line 2: 'ftp://b' is not a URL"),
        ("", "lists no engine"),
    ):
        file.write_text(text)
        eventually(lambda message=message: message in proxy.log())
        assert list(listed(proxy)) == ["http://127.0.0.1:1", backend.url]
        assert proxy.ask({})[0] == 200


def test_a_file_is_read_as_people_save_it(directory):
    text = "\ufeff# Rack 1\r\n a:1 , http://a:2/v1,  # two GPUs\r\n\r\n\tb:1"
    (file := directory / "engines").write_bytes(text.encode())
    assert read_hosts(file) == [["http://a:1", "http://a:2"], ["http://b:1"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("a:1".encode("utf-16"), "is not UTF-8"),
        (b"a:1\na:1", "given twice"),
        (b"me:secret@a", "cannot have a user"),
        (bytes(2 << 20), "over the limit"),
    ],
    ids=["absent", "utf-16", "twice", "password", "large"],
)
def test_a_bad_file_is_refused_at_the_start(directory, content, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ucmd.proxy.run", None)
    if content:
        (directory / "engines").write_bytes(content)
    error = CliRunner().invoke(app, ["proxy", f"--engine-file={directory}/engines"]).exception
    assert message in str(error)
    assert "secret" not in str(error)


@as_root
def test_each_address_of_a_name_is_an_engine(directory, cleanups):
    first = cleanups.enter_context(Backend())
    second = cleanups.enter_context(Backend(first.server_port, address="127.0.0.2"))
    (hosts := directory / "hosts").write_text("")
    (switch := directory / "switch").write_text("hosts: files\n")
    mounts = f"mount --bind {hosts} /etc/hosts; mount --bind {switch} /etc/nsswitch.conf"
    ucmctl = ["env", "RESOLV_MULTI=on", *after(mounts, "--mount"), *UCMCTL]
    proxy = cleanups.enter_context(Proxy(f"--engine-dns=fleet:{first.server_port}", ucmctl=ucmctl))
    assert proxy.ask({})[1]["error"]["message"] == "no engine answered; there is none"
    hosts.write_text("127.0.0.1 fleet\n127.0.0.2 fleet\n::1 fleet\n")
    eventually(lambda: list(listed(proxy)) == [first.url, second.url])
    assert {proxy.ask({"prompt": n})[1]["from"] for n in "abcd"} == {first.url, second.url}
    hosts.write_text("127.0.0.2 fleet\n")
    eventually(lambda: list(listed(proxy)) == [second.url])


def test_the_metrics_count_replies_and_failures(cleanups):
    backend = cleanups.enter_context(Backend())
    proxy = cleanups.enter_context(Proxy("--engine", backend.url))
    assert proxy.ask({})[0] == 200
    backend.answer = lambda exchange: (exchange.begin_stream(), exchange.drop())
    with pytest.raises(http.client.IncompleteRead):
        proxy.ask({})
    backend.kill()
    assert proxy.ask({})[0] == 502
    found, engine = metrics(proxy), (backend.url, "decode")
    assert found["ucmd_proxy_replies_total", "502"] == 1
    assert found["ucmd_proxy_first_byte_seconds_count",] == 1
    names = "up", "in_flight", "requests_total", "failures_total"
    assert [found[f"ucmd_proxy_engine_{name}", *engine] for name in names] == [0, 0, 3, 2]
