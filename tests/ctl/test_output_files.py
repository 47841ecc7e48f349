"""No command replaces a file unless it is forced to."""

import gzip
import json
import stat

import pytest

from support.daemon import UCMCTL, run


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["trace.jsonl", "trace.jsonl.gz"])
def test_a_trace_replaces_a_file_only_when_forced(daemon, directory, name):
    path = directory / name
    path.write_text("precious" * 100)
    refused = daemon.ctl("trace", path, "--seconds", 0.1)
    assert refused.stderr == f"ucmctl: {path} exists; pass --force to replace it\n"
    assert (refused.returncode, path.read_text()) == (1, "precious" * 100)
    assert daemon.ctl("trace", path, "--seconds", 0.1, "--force").returncode == 0
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        assert file.read() == b""
    assert mode(path) == 0o600


def test_a_trace_is_private_and_may_go_to_a_pipe(daemon, directory):
    assert daemon.ctl("trace", directory / "new", "--seconds", 0.1).returncode == 0
    assert mode(directory / "new") == 0o600
    assert daemon.ctl("trace", "/dev/stdout", "--seconds", 0.1).returncode == 0


def test_a_plot_replaces_a_file_only_when_forced(directory):
    trace, plot = directory / "trace.jsonl", directory / "plot.svg"
    trace.write_text(json.dumps({"timestamp": 0, "hash_ids": list(range(100))}))
    plot.write_text("precious")
    command = [*UCMCTL, "simulate", trace, "--capacity", 50, "--plot", plot]
    refused = run(command)
    assert (refused.returncode, refused.stdout, plot.read_text()) == (1, "", "precious")
    assert "--force" in refused.stderr
    assert run([*command, "--force"]).returncode == 0
    assert "<svg" in plot.read_text()


def test_a_unit_that_was_edited_is_replaced_only_when_forced(directory):
    install = [*UCMCTL, "install-service", "--root", directory]
    assert run(install).returncode == 0
    service, socket = sorted((directory / "etc/systemd/system").iterdir())
    settings = directory / "etc/ucmd/ucmd.toml"
    assert (mode(service), mode(settings)) == (0o644, 0o600)
    service.unlink()
    socket.write_text("edited")
    settings.write_text("mine")
    settings.chmod(0o644)
    assert f"{socket} exists; pass --force" in run(install).stderr
    assert (service.exists(), socket.read_text()) == (False, "edited")
    assert run([*install, "--force"]).returncode == 0
    assert "ListenStream" in socket.read_text()
    assert (settings.read_text(), mode(settings)) == ("mine", 0o600)
