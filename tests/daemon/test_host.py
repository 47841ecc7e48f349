"""Starting on hosts that are short of something, and clients in containers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import UCMCTL, UCMD, eventually, run
from support.engine import prompt
from support.host import AS_NOBODY, NOBODY, after, as_root, refusal, with_shm
from ucmd.backends.memory import host_memory
from ucmd.backends.memory.numa import choose_placement

WITH_LITTLE_MEMLOCK = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"]


def _works(start_engine, daemon):
    engine = start_engine(daemon.socket)
    return engine.store(prompt(1, 20)) == engine.load(prompt(1, 20)) == 20


def _segments():
    return set(Path("/dev/shm").glob("ucmd-*"))


def _own_segments(daemon):
    maps = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    return {segment for segment in _segments() if str(segment) in maps}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_the_arena_is_allocated_up_front_and_freed_on_a_stop(daemon, number):
    arena, table = sorted(_own_segments(daemon))
    assert arena.stat().st_blocks * 512 == arena.stat().st_size == 64 << 20
    assert {path.stat().st_mode & 0o777 for path in (arena, table, daemon.socket)} == {0o600}
    assert table.read_bytes()[:12] == b"ucmdtabl\2\0\0\0"
    assert daemon.end(number) == 0
    assert not any(path.exists() for path in (arena, table, daemon.socket))


@as_root
def test_the_arena_is_locked(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text().split()
    assert int(status[status.index("VmLck:") + 1]) == 64 << 10
    assert daemon.dram()["locked"]


def test_a_memfd_arena_has_no_name(start_daemon, start_engine):
    daemon = start_daemon("--backing", "memfd")
    assert _works(start_engine, daemon)
    assert not _own_segments(daemon)


@as_root
def test_huge_pages_are_used_or_missed_by_name(directory, start_daemon, start_engine, cleanups):
    assert "vm.nr_hugepages" in refusal(directory, "--backing", "hugetlb", "--dram", "64T")
    setting = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages")
    before = setting.read_text()
    cleanups.callback(setting.write_text, before)
    setting.write_text(str(int(before) + 4))
    free = host_memory.free_huge_pages()
    assert _works(start_engine, start_daemon("--backing", "hugetlb", dram="8M"))
    assert host_memory.free_huge_pages() == free - 4


@as_root
def test_with_no_flags_it_starts_as_any_user_and_is_found(directory, cleanups):
    os.chown(directory, NOBODY, NOBODY)
    user = [*WITH_LITTLE_MEMLOCK[:2], *AS_NOBODY, "env", f"XDG_RUNTIME_DIR={directory}"]
    daemon = subprocess.Popen([*user, *UCMD], stderr=subprocess.PIPE, text=True)
    cleanups.callback(daemon.wait)
    cleanups.callback(daemon.terminate)
    assert f"{directory}/ucmd/ucmd.sock" in run([*user, *UCMCTL, "ping", "--wait", 100]).stdout
    daemon.terminate()
    assert "running unlocked: cannot lock" in daemon.communicate()[1]


@as_root
def test_the_sockets_mode_decides_who_gets_in(directory, start_daemon):
    directory.chmod(0o755)
    private, shared = start_daemon(), start_daemon("--socket-mode", "666")

    def ping(daemon):
        return run([*AS_NOBODY, *UCMCTL, "ping", "--socket", daemon.socket])

    assert ping(shared).returncode == 0
    assert "Permission denied" in ping(private).stderr
    private.socket.chmod(0o666)
    assert f"user {NOBODY} may not use this daemon" in ping(private).stderr


@as_root
def test_a_low_lock_limit_is_a_warning_unless_locking_was_asked_for(directory, start_daemon):
    line = refusal(directory, "--dram", "64M", "--lock", prefix=WITH_LITTLE_MEMLOCK)
    assert "cannot lock 64 MiB: RLIMIT_MEMLOCK is 64 KiB; set LimitMEMLOCK=infinity" in line
    daemon = start_daemon(prefix=WITH_LITTLE_MEMLOCK)
    assert "running unlocked" in daemon.log()
    assert not daemon.dram()["locked"]
    assert "lock " not in start_daemon("--no-lock", prefix=WITH_LITTLE_MEMLOCK).log()


@as_root
def test_a_small_dev_shm_is_found_before_allocating(directory, start_daemon, start_engine):
    line = refusal(directory, "--dram", "1G", prefix=with_shm("64m"))
    assert "/dev/shm has 64 MiB free" in line
    assert "--backing memfd" in line
    daemon = start_daemon(dram=None, prefix=with_shm("64m"))
    assert daemon.dram()["backing"] == "memfd"
    assert _works(start_engine, daemon)


@as_root
def test_a_cgroups_limit_is_found_before_allocating(directory, start_daemon, cleanups):
    version_1 = Path("/sys/fs/cgroup/memory").exists()
    group = Path("/sys/fs/cgroup", "memory" if version_1 else "", directory.name)
    group.mkdir()
    cleanups.callback(group.rmdir)
    (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(str(400 << 20))
    inside = after(f"echo $$ >{group}/cgroup.procs")
    line = refusal(directory, "--dram", "1G", prefix=inside)
    assert "the cgroup's memory limit leaves" in line
    assert "MemoryMax" in line
    assert start_daemon(dram=None, prefix=inside).dram()["capacity_bytes"] <= 50 << 20


def test_more_than_the_hosts_memory_is_refused(directory):
    assert "cannot allocate 900 TiB" in refusal(directory, "--dram", "900T")


def test_a_second_daemon_on_the_same_socket_refuses(directory, start_daemon, start_engine):
    daemon = start_daemon(socket=directory / "refused.sock")
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 20))
    assert "already running" in refusal(directory, "--dram", "8M")
    Path(f"{daemon.socket}.lock").unlink()
    assert "already listening" in refusal(directory, "--dram", "8M")
    assert start_engine(daemon.socket).load(prompt(1, 20)) == 20


@as_root
def test_a_second_daemon_with_the_same_arena_name_refuses(directory, start_daemon, start_engine):
    daemon = start_daemon(socket=directory / "refused.sock")
    start_engine(daemon.socket).store(prompt(1, 20))
    segments = _own_segments(daemon)
    same_path_elsewhere = after(f"mount -t tmpfs tmpfs {directory}", "--mount")
    assert "is using the arena" in refusal(directory, "--dram", "8M", prefix=same_path_elsewhere)
    assert segments <= _segments()
    assert start_engine(daemon.socket).load(prompt(1, 20)) == 20


def test_a_file_in_the_sockets_place_is_left_alone(directory):
    (directory / "refused.sock").write_text("precious")
    assert "is not a socket" in refusal(directory)
    assert (directory / "refused.sock").read_text() == "precious"


_IN_A_CONTAINER = """
import os, sys
from support.daemon import eventually
from support.engine import Engine, prompt

assert os.getpid() == 1 and not os.listdir("/dev/shm")
engine = Engine("/mnt/0.sock")
for line in sys.stdin:
    keys = prompt(int(line), 20)
    print(eventually(lambda: engine.load(keys)), engine.store(prompt(int(line), 30)), flush=True)
"""


@as_root
def test_a_container_needs_only_the_sockets_directory(directory, daemon, start_engine, cleanups):
    setup = f"mount --bind {directory} /mnt; mount -t tmpfs tmpfs /dev/shm"
    container = after(setup, "--pid", "--ipc", "--net", "--mount", "--fork", "--kill-child")
    inside = subprocess.Popen(
        [*container, sys.executable, "-c", _IN_A_CONTAINER],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    cleanups.enter_context(inside)
    cleanups.callback(inside.kill)
    for seed in (1, 2):
        if seed == 2:
            daemon.end(signal.SIGKILL)
            daemon.start()
        outside = start_engine(daemon.socket)
        outside.store(prompt(seed, 20))
        print(seed, file=inside.stdin, flush=True)
        assert inside.stdout.readline() == "20 30\n"
        assert outside.load(prompt(seed, 30)) == 30
        outside.client.close()
    inside.kill()
    eventually(lambda: daemon.stats()["clients"] == [])


def test_the_arena_goes_to_the_numa_nodes_that_have_gpus(tmp_path):
    (tmp_path / "devices/system/node").mkdir(parents=True)
    (tmp_path / "devices/system/node/has_memory").write_text("0-3\n")
    assert choose_placement("auto", tmp_path) is None
    gpu, switch, other = ("0x10de", "0x030200"), ("0x10de", "0x068000"), ("0x1a03", "0x030000")
    for number, (kind, node) in enumerate([(gpu, 1), (gpu, 3), (gpu, -1), (switch, 0), (other, 2)]):
        device = tmp_path / f"bus/pci/devices/{number}"
        device.mkdir(parents=True)
        for name, value in zip(("vendor", "class", "numa_node"), (*kind, node), strict=True):
            (device / name).write_text(f"{value}\n")
    assert str(choose_placement("auto", tmp_path)) == "interleave:1,3"
    assert str(choose_placement("Bind: 0-1, 3", tmp_path)) == "bind:0,1,3"
    assert choose_placement("off", tmp_path) is None


@pytest.mark.parametrize("setting", ["bind:0", "interleave:0"])
def test_a_numa_placement_is_applied(start_daemon, start_engine, setting):
    daemon = start_daemon("--numa", setting)
    assert daemon.dram()["numa"] == setting
    assert _works(start_engine, daemon)
    script = f"from ucmd.backends.memory.numa import *; choose_placement({setting!r}).apply(5)"
    maps = run([sys.executable, "-c", f"{script}; print(open('/proc/self/numa_maps').read())"])
    assert setting.replace("interleave", "prefer") in maps.stdout
