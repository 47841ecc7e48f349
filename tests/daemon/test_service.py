"""The systemd units, and the daemon's side of systemd's protocols."""

import grp
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import UCMCTL, UCMD, eventually, run, stop_process
from support.engine import prompt
from support.host import AS_NOBODY, as_nobody_in, as_root
from ucmd.daemon.config import load_config
from ucmd.daemon.systemd import ServiceManager

KEYS = prompt(1, 20)


@pytest.fixture(params=["path", "abstract"])
def manager(request, directory, monkeypatch):
    """The socket on which systemd would be listening."""
    path = str(directory / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path if request.param == "path" else f"\0{path}")
        listener.settimeout(20)
        monkeypatch.setenv("NOTIFY_SOCKET", path if request.param == "path" else f"@{path}")
        yield listener


def _until(manager, wanted):
    lines = []
    while wanted not in lines:
        lines += manager.recv(4096).decode().splitlines()
    return lines


def test_the_installed_units_pass_systemds_checks(directory):
    assert run([*UCMCTL, "install-service", "--root", directory]).returncode == 0
    units = sorted((directory / "etc/systemd/system").iterdir())
    assert [unit.name for unit in units] == ["ucmd.service", "ucmd.socket"]
    verified = run(["systemd-analyze", "verify", *units])
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")
    assert f'ExecStart="{sys.executable}" ' in units[0].read_text()
    service = units[0].read_text()
    after = re.search("^After=(.*)", service, re.MULTILINE)[1].split()
    assert {"local-fs.target", "remote-fs.target", "network-online.target"} <= set(after)
    assert "\nStartLimitIntervalSec=0\n" in service
    users = run(["systemd-sysusers", "--dry-run", f"--root={directory}"])
    assert "Creating user 'ucmd'" in users.stderr


def test_the_example_settings_are_valid_and_a_reinstall_keeps_the_users(directory):
    run([*UCMCTL, "install-service", "--root", directory])
    settings = directory / "etc/ucmd/ucmd.toml"
    lines = settings.read_text().splitlines()
    settings.write_text("\n".join(line[2:] for line in lines if " = " in line))
    assert "Kept" in run([*UCMCTL, "install-service", "--root", directory]).stdout
    assert load_config(settings, {}).dram == 64 << 30


def test_readiness_comes_once_it_serves(manager, directory, start_engine, cleanups):
    path = directory / "ucmd.sock"
    daemon = cleanups.enter_context(subprocess.Popen([*UCMD, "--socket", path, "--dram", "8M"]))
    cleanups.callback(daemon.terminate)
    assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in _until(manager, "READY=1"))
    assert start_engine(path, required=True).store(KEYS) == 20
    daemon.terminate()
    _until(manager, "STOPPING=1")
    assert "EXTEND_TIMEOUT_USEC=10000000" in _until(manager, "STATUS=Writing to SSD")


def test_long_work_keeps_extending_the_timeout(manager):
    with ServiceManager().taking_long("Working"):
        _until(manager, "STATUS=Working")
        assert manager.recv(4096) == b"EXTEND_TIMEOUT_USEC=10000000"


def test_the_watchdog_is_fed_only_while_the_daemon_runs(manager, start_daemon):
    daemon = start_daemon(env={"WATCHDOG_USEC": "400000"})
    for _ in range(3):
        _until(manager, "WATCHDOG=1")
    stop_process(daemon.process.pid)
    manager.settimeout(0.6)
    with pytest.raises(TimeoutError):
        _until(manager, "nothing that it says")
    daemon.process.send_signal(signal.SIGCONT)
    manager.settimeout(20)
    _until(manager, "WATCHDOG=1")


def test_a_client_starts_the_daemon_through_socket_activation(directory, start_engine, cleanups):
    path = directory / "activated.sock"
    command = ["systemd-socket-activate", "--listen", path, *UCMD, "--dram", "8M"]
    daemon = cleanups.enter_context(subprocess.Popen(command))
    cleanups.callback(daemon.terminate)
    eventually(path.exists)
    engine = start_engine(path)
    assert eventually(lambda: engine.store(KEYS), 30) == engine.load(KEYS) == 20
    daemon.terminate()
    assert daemon.wait(30) == 0
    assert path.exists()  # It is systemd's.


_LOAD = """
import sys
from support.engine import Engine, prompt
print(Engine(sys.argv[1], required=True).load(prompt(1, 20)))
"""


@as_root
def test_the_sockets_group_gets_in_and_others_are_told_the_fix(
    start_daemon, start_engine, directory
):
    directory.chmod(0o755)
    daemon = start_daemon("--socket-group", "daemon")
    start_engine(daemon.socket).store(KEYS)
    command = [sys.executable, "-c", _LOAD, daemon.socket]
    options = {"env": {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}}
    member = as_nobody_in(grp.getgrnam("daemon").gr_gid)
    assert run([*member, *command], **options).stdout == "20\n"
    assert "usermod -aG daemon" in run([*AS_NOBODY, *command], **options).stderr
