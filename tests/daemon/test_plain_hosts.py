"""Pythons and kernels that lack what the usual ones have. tests/wheels runs a real such Python."""

import os
import re
from pathlib import Path

import pytest

from support.daemon import UCMCTL, run
from support.engine import prompt
from support.host import after, as_root, refusal

# conda-forge and uv build against a C library that is older than these.
LACKING = (
    r"os\.(memfd_create|MFD_|pidfd_open|P_PIDFD|copy_file_range|RWF_)|signal\.pidfd_send_signal"
    r"|fcntl\.F_(\w+_SEALS|SEAL_)|mmap\.MADV_FREE|select\.EPOLLEXCLUSIVE"
)
WITHOUT_THEM = f"""
import fcntl, mmap, os, re, select, signal
for module in fcntl, mmap, os, select, signal:
    for name in dir(module):
        if re.match({LACKING!r}, module.__name__ + "." + name):
            delattr(module, name)
"""


def test_the_package_uses_no_name_that_those_pythons_lack():
    root = Path(__file__).parents[2]
    folders = "ucmd", "ipc", "backends", "engine_shims"
    files = [file for folder in folders for file in (root / folder).rglob("*.py")]
    assert files
    assert [str(file) for file in files if re.search(LACKING, file.read_text())] == []


@pytest.mark.parametrize("backing", ["shm", "memfd"])
def test_it_serves_without_them(start_daemon, start_engine, directory, drive, backing):
    (directory / "sitecustomize.py").write_text(WITHOUT_THEM)
    env = {"PYTHONPATH": f"{directory}:{os.environ.get('PYTHONPATH', '')}"}
    daemon = start_daemon("--backing", backing, "--ssd", f"{drive}:8M", env=env)
    engine = start_engine(daemon.socket)
    assert engine.store(prompt(1, 20)) == engine.load(prompt(1, 20)) == 20
    assert daemon.flush()["blocks"] == 20
    doctor = run([*UCMCTL, "doctor", "--socket", daemon.socket], env={**os.environ, **env})
    assert doctor.returncode == 0, doctor.stdout


@as_root
@pytest.mark.parametrize("stat", [None, "cache 0"], ids=["absent", "short"])
def test_a_cgroup_that_says_little_still_sets_the_limit(start_daemon, directory, stat):
    files = {"memory.max": 400 << 20, "memory.current": 0, "memory.stat": stat}
    files |= {"memory/memory.limit_in_bytes": 400 << 20, "memory/memory.usage_in_bytes": 0}
    files |= {"memory/memory.stat": stat}
    (directory / "cgroup/memory").mkdir(parents=True)
    for name, value in files.items():
        if value is not None:
            (directory / "cgroup" / name).write_text(f"{value}\n")
    inside = after(f"mount --bind {directory}/cgroup /sys/fs/cgroup", "--mount")
    assert start_daemon(dram=None, prefix=inside).dram()["capacity_bytes"] == 50 << 20
    assert "limit leaves 400 MiB" in refusal(directory, "--dram", "1G", prefix=inside)
