"""Every shell command of the manual works, and so does every one of the last release's."""

import grp
import json
import os
import re
import shlex
import threading

import pytest
import yaml

from benchmarks import traffic
from support import manual, mindie
from support.config_file import ConfigFile
from support.engine import prompt
from support.proxy import Backend
from support.stores import free_port
from support.terminal import Terminal
from ucmd import block_hashes

# The commands that this file does not run, each with the test that does, or with what it lacks.
ELSEWHERE = {
    r"(python3 -m venv|pip install)": "tests/wheels",
    r"make ": "CI, or by hand for a benchmark",
    r"\S*python -m benchmarks": "by hand",
    r"vllm serve": "tests/engines/vllm/test_serving.py",
    r"python -m sglang|\s+.module_path": "tests/engines/sglang",
    r"ucmd .*--store|export AWS|aws ": "tests/stores/test_manual_stores.py",
    r".*support.conformance": "tests/backends/test_shared_stores.py",
    r"ucmd .*--hbm": "a GPU",
    r"helm|kubectl": "a cluster",
    r"docker": "a Docker engine",
    r"systemd-sysusers|usermod": "a booted systemd",
}


def runnable():
    found = {}
    for page in (*manual.PAGES, manual.RELEASED):
        for number, script in enumerate(manual.scripts(page)):
            if own := tuple(line for line in script if not re.match("|".join(ELSEWHERE), line)):
                found.setdefault(own, f"{page.stem}-{number}")
    return [pytest.param(script, id=name) for script, name in found.items()]


@pytest.fixture
def terminal(directory, cleanups, start_daemon, start_engine):
    """On a host that has what the examples speak of, and whose engine is in use."""
    settings = ConfigFile(directory / "ucmd.toml", dram="32M")
    daemon = start_daemon("--config", settings.path, dram=None)
    settings.change(dram="64M")
    engine = start_engine(daemon.socket, model="llama-3-8b@1")
    engine.store(block_hashes(range(4), 1, salt="alice"))
    engine.kv.pin(prompt(0, 4), 600)
    (pin,) = json.loads(daemon.ctl("pins", "--json").stdout)
    traffic.write_trace(directory / "trace", traffic.Traffic().chats(40))
    for folder in ("nvme", "nvme0/ucmd", "nvme1/ucmd", "kv"):
        (directory / folder).mkdir(parents=True)
    mindie.save_package(directory)

    stop = threading.Event()

    def serve_requests():
        for seed in range(3000):
            engine.peek(keys := prompt(seed % 5, 8))
            engine.store(keys)
            if stop.wait(0.05):
                return

    (thread := threading.Thread(target=serve_requests)).start()
    cleanups.callback(thread.join)
    cleanups.callback(stop.set)
    hosts = ("host1:8000", "host1:8001", "host2:8000", "host2:8001")
    places = {host: f"127.0.0.1:{cleanups.enter_context(Backend()).server_port}" for host in hosts}
    places |= {
        "vllm:8000": places["host1:8000"],
        r"0\.0\.0\.0": "127.0.0.1",
        "9469": free_port(),
        "--seconds 3600": "--seconds 1",
        r"\bID\b": pin["id"],
        "TRACE": "trace",
        "/opt/ucmd/bin/ucmctl install-service": "ucmctl install-service --root .",
        "-R kv": f"-R {os.getgid()}",
        '"inference"': json.dumps(grp.getgrgid(os.getgid()).gr_name),
    }
    with Terminal(directory, daemon.socket, **places) as terminal:
        terminal.env["PYTHONPATH"] = str(directory)
        yield terminal


@pytest.mark.parametrize("script", runnable())
def test_a_script_runs(terminal, script):
    for command in script:
        terminal.type(command)


@pytest.mark.parametrize("page", ["docs/configuration.md", manual.RELEASED], ids=["now", "0.1"])
def test_the_example_settings_start_a_daemon(terminal, page):
    (terminal.directory / "example").write_text(terminal.adapt(manual.snippets(page, "toml")[0]))
    terminal.type("ucmd --config example")
    assert len(json.loads(terminal.type("ucmctl stats --json"))["ssd"]["drives"]) == 2


@pytest.mark.parametrize("page", ["docs/traces.md", manual.RELEASED], ids=["now", "0.1"])
def test_the_example_line_is_a_trace(directory, page):
    (directory / "twice").write_text(2 * manual.snippets(page, "json")[0])
    results = Terminal(directory).type("ucmctl simulate twice --capacity 3 --policy lru --json")
    assert json.loads(results)[0]["hit_ratio"] == 0.5


def test_the_container_of_the_released_daemonset_gets_ready(directory):
    (daemonset,) = map(yaml.safe_load, manual.snippets(manual.RELEASED, "yaml"))
    (container,) = daemonset["spec"]["template"]["spec"]["containers"]
    with Terminal(directory) as terminal:
        terminal.type(shlex.join(container["command"]))
        terminal.type(shlex.join(container["readinessProbe"]["exec"]["command"]))
        assert terminal.socket.stat().st_mode & 0o777 == 0o666
