"""Flags, the configuration file and `ucmctl`."""

import json
import os
import signal
import subprocess

import pytest

from support.daemon import UCMCTL, UCMD, run
from support.engine import prompt
from ucmd import Client
from ucmd.ipc.text import format_size, parse_size


def test_sizes_read_as_people_type_them():
    typed = ["8G", "8g", "8GiB", "8 gb", " 8 GB ", "8Gi", "8192M", "8.0G", "8589934592"]
    assert {parse_size(text) for text in typed} == {8 << 30}
    assert parse_size("1.5T") == parse_size(format_size(3 << 39)) == 3 << 39


def test_a_file_as_windows_saves_it_is_read_and_flags_win(directory, start_daemon):
    config = directory / "ucmd.toml"
    text = '\ufeff# Cache\r\n\r\ndram = "12 mb"\r\npage_size = "64K"\r\npolicy = "lru"\r\n'
    config.write_bytes(text.encode())
    dram = start_daemon("--config", config, "--page-size", "8k", dram=None).dram()
    assert (dram["capacity_bytes"], dram["page_bytes"], dram["policy"]) == (12 << 20, 8192, "lru")


@pytest.mark.parametrize(
    ("flags", "file", "complaint"),
    [
        (["--dram", "8X"], None, "--dram: '8X' is not a size"),
        (["--dram", "-1G"], None, "--dram: '-1G' is not a size"),
        (["--dram", "8"], None, "8 B is less than one page"),
        (["--page-size", "5K"], None, "--page-size: 5 KiB is not a power of two"),
        (["--policy", "best"], None, "--policy: 'best' is not one of"),
        (["--backing", "disk"], None, "not 'disk'"),
        (["--hbm", "8G"], None, "--hbm: '8G' is not GPU:SIZE"),
        (["--hbm", "0:1G", "--hbm", "0:2G"], None, "GPU 0 is given twice"),
        (["--numa", "bind:999"], None, "no node 999"),
        (["--socket", "/tmp/" + "x" * 200], None, "too long: 205 bytes, and Linux allows 107"),
        (["--config", "/absent.toml"], None, "cannot read /absent.toml: No such file"),
        (["--config", "/dev/zero"], None, "over the limit of 1 MiB"),
        ([], b'darm = "1G"', "unknown key 'darm'; did you mean 'dram'?"),
        ([], b'"\\u001b[2J" = 1', r"unknown key '\x1b[2J'"),
        ([], b'dram = "lots"', "dram: 'lots' is not a size"),
        ([], b"\ndram = 8G", "line 2"),
        ([], b"\xff\xfed\0", "can't decode"),
    ],
)
def test_bad_settings_get_one_line_and_harm_nothing(directory, flags, file, complaint):
    if file is not None:
        (directory / "ucmd.toml").write_bytes(file)
        flags = ["--config", directory / "ucmd.toml"]
    finished = run([*UCMD, "--socket", directory / "ucmd.sock", *flags])
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    assert complaint in line


def test_a_bad_start_on_a_running_daemons_socket_leaves_its_data(daemon, start_engine):
    start_engine(daemon.socket).store(prompt(1, 9))
    assert run([*UCMD, "--socket", daemon.socket, "--dram", "lots"]).returncode == 1
    assert start_engine(daemon.socket).load(prompt(1, 9)) == 9


def test_a_client_refuses_a_socket_path_that_is_too_long():
    with pytest.raises(ValueError, match="too long"):
        Client("/tmp/" + "x" * 200)


def test_ping_waits_for_the_daemon(directory, start_daemon):
    ping = [*UCMCTL, "ping", "--socket", str(directory / "later.sock")]
    absent = run(ping)
    assert absent.returncode == 1
    assert absent.stderr.startswith(f"ucmctl: no ucmd daemon at {directory}/later.sock")
    with subprocess.Popen([*ping, "--wait", "60"], stdout=subprocess.PIPE, text=True) as waiting:
        start_daemon(socket=directory / "later.sock")
        assert "is serving" in waiting.communicate()[0]
    assert waiting.returncode == 0


def test_stats_count_the_traffic_and_keep_names_as_text(daemon, start_engine):
    engine = start_engine(daemon.socket, model="[red]a\x1b[2J\nb")
    engine.store(prompt(1, 10))
    engine.load(prompt(1, engine.kv.lookup(prompt(1, 40))))
    stats = json.loads(daemon.ctl("stats", "--json").stdout)
    expected = {"capacity_bytes": 64 << 20, "used_bytes": 10 << 16, "blocks": 10, "held_bytes": 0}
    assert expected.items() <= stats["dram"].items()
    assert stats["ssd"] == {"capacity_bytes": 0, "used_bytes": 0, "blocks": 0, "drives": []}
    (client,) = stats["clients"]
    expected = {"pid": os.getpid(), "requested_blocks": 40, "hit_blocks": 10, "stored_blocks": 10}
    assert expected.items() <= client.items()
    assert stats["namespaces"][0]["model"] == "[red]a\x1b[2J\nb"
    table = daemon.ctl("stats").stdout
    assert r"[red]a\x1b[2J\nb" in table
    assert "25.0%" in table
    assert "640 KiB" in table


def test_watch_goes_on_through_a_restart(daemon):
    command = [*UCMCTL, "stats", "--watch", "--json", "--socket", daemon.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        try:
            updates = (json.loads(watch.stdout.readline()) for _ in range(30))
            assert "dram" in next(updates)
            daemon.end()
            assert any("error" in update for update in updates)
            daemon.start()
            assert any("dram" in update for update in updates)
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 0


def test_bench_measures_everything():
    figures = json.loads(run([*UCMCTL, "bench", "--size", "32M", "--json"]).stdout)
    assert [figure["unit"] for figure in figures] == ["µs"] * 4 + ["GB/s"] * 4
    assert all(figure["value"] > 0 for figure in figures)
    refused = run([*UCMCTL, "bench", "--device", "cuda:99"])
    assert refused.stderr.startswith("ucmctl: there is no cuda:99")
