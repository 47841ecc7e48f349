import socket

import psutil
import pytest

from support.engine import prompt
from support.host import refusal
from support.metrics import scrape
from support.stores import free_port


def test_nothing_listens_unless_it_is_asked_to(daemon):
    assert psutil.Process(daemon.process.pid).net_connections("inet") == []


def test_names_stay_text_and_labels_are_bounded(start_daemon, start_engine):
    port = free_port()
    daemon = start_daemon("--metrics", port)
    (listener,) = psutil.Process(daemon.process.pid).net_connections("inet")
    assert listener.laddr.ip == "127.0.0.1"
    engine = start_engine(daemon.socket, block_bytes=64, model='a"} 1\n\x1b\\\ud800')
    engine.store(prompt(1, 4))
    engine.peek(prompt(1, 6))
    engine.kv.request(prompt(3, 5)).match(start=5)
    for number in range(60):
        kv = engine.client.register(f"{number}" + "x" * 1000, engine.pool.tensors)
        kv.store(prompt(2, 1), [0]).wait()

    samples = scrape(port)
    models = {s.labels["model"]: s.value for s in samples if s.name == "ucmd_model_dram_bytes"}
    assert models[r'a"} 1\n\x1b\\ud800'] == 4 * 64
    assert (len(models), max(map(len, models)), models["(other)"]) == (33, 100, 29 * 64)
    values = {(s.name, *s.labels.values()): s.value for s in samples}
    assert values["ucmd_hit_blocks_total",] == 4
    assert values["ucmd_engine_blocks_total",] == 5
    assert values["ucmd_missed_blocks_total", "never_stored"] == 2
    assert values["ucmd_latency_seconds_count", "lookup"] == 2


@pytest.mark.parametrize("address", ["localhost", "localhost:0", "localhost:99999"])
def test_a_bad_address_is_refused(directory, address):
    assert "like 127.0.0.1:9469" in refusal(directory, "--metrics", address)


def test_a_port_in_use_is_named(directory):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = refusal(directory, "--dram=2M", "--metrics", taken.getsockname()[1])
    assert "cannot serve metrics on 127.0.0.1" in line
