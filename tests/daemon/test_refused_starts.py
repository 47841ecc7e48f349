"""A start that is refused leaves the last daemon's arena and the drives as they were."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from support.daemon import UCMD, eventually, run
from support.engine import prompt
from support.host import AS_NOBODY, NOBODY, after, as_root
from support.mid_copy import pause_in_mid_copy, store_until_told

KEYS = prompt(1, 20)


def refused(daemon, *flags, prefix=()):
    finished = run([*prefix, *UCMD, "--socket", daemon.socket, *flags])
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    return line


def hand_on(daemon, start_engine):
    engine = start_engine(daemon.socket)
    assert engine.store(KEYS) == 20
    engine.client.close()
    daemon.flush()
    daemon.end(signal.SIGUSR1)
    return daemon


def state_of(*files):
    return {file: (file.stat().st_ino, file.read_bytes()) for file in files}


@pytest.fixture
def small_shm(cleanups):
    """A prefix for commands that share a /dev/shm of their own, and the path to it from here."""

    def mount(options):
        command = [*after(f"mount -t tmpfs -o {options} tmpfs /dev/shm; echo", "--mount"), "cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cleanups.enter_context(holder).stdout.readline()
        prefix = ["nsenter", f"--target={holder.pid}", "--mount"]
        return prefix, Path(f"/proc/{holder.pid}/root/dev/shm")

    return mount


def test_no_kind_of_refusal_changes_the_arena_or_a_drive(
    start_daemon, start_engine, directory, drive, cleanups
):
    (busy := directory / "busy").mkdir()
    start_daemon("--ssd", f"{busy}:1M", dram="2M")
    (directory / "alias").symlink_to(drive)
    taken = cleanups.enter_context(socket.create_server(("127.0.0.1", 0)))
    daemon = hand_on(start_daemon("--ssd", f"{drive}:8M", dram="4M"), start_engine)
    before = state_of(*daemon.segments(), *drive.iterdir())
    for mistake, cause in (
        (["--dram=500T"], "cannot allocate 500 TiB"),
        (["--dram=8"], "less than one page"),
        (["--backing=hugetlb", "--dram=64T"], "vm.nr_hugepages"),
        ([f"--metrics={taken.getsockname()[1]}"], "cannot serve metrics"),
        (["--metrics=a..b:9469"], "cannot serve metrics"),
        ([f"--ssd={busy}:1M"], "another ucmd daemon is using it"),
        ([f"--ssd={directory}/alias:4M"], "it is given twice"),
        (["--store=valkey://"], "has no host"),
        (["--socket-group=no-such-group"], "there is no group"),
    ):
        # Were they to start, these sizes would replace the arena and cut the drive.
        assert cause in refused(daemon, "--dram=6M", f"--ssd={drive}:2M", *mistake)
        assert state_of(*daemon.segments(), *drive.iterdir()) == before, mistake
    assert daemon.start().dram()["blocks"] == daemon.ssd()["blocks"] == 20
    assert start_engine(daemon.socket).load(KEYS) == 20


@as_root
def test_nor_does_one_for_lack_of_a_privilege(start_daemon, start_engine, directory):
    os.chown(directory, NOBODY, NOBODY)
    user = ["prlimit", "--memlock=65536", *AS_NOBODY]
    daemon = hand_on(start_daemon("--no-lock", dram="4M", prefix=user), start_engine)
    before = state_of(*daemon.segments())
    assert "add the daemon's user" in refused(daemon, "--dram=6M", "--socket-group=0", prefix=user)
    assert "cannot lock" in refused(daemon, "--dram=6M", "--lock", prefix=user)
    assert state_of(*daemon.segments()) == before
    assert daemon.start().dram()["blocks"] == 20


@as_root
def test_nor_does_one_with_no_room_for_both_arenas(start_daemon, start_engine, small_shm, drive):
    inside, shm = small_shm("size=40M")
    daemon = hand_on(start_daemon(dram="24M", prefix=inside), start_engine)
    before = state_of(*shm.iterdir())
    assert "/dev/shm has 40 MiB free" in refused(daemon, "--dram=39M", prefix=inside)
    # In a user namespace the capability to lock memory is there, and counts for nothing.
    powerless = [*inside, "prlimit", "--memlock=65536", "unshare", "--map-root-user"]
    assert "cannot lock" in refused(daemon, "--dram=30M", "--lock", prefix=powerless)
    little_address_space = [*inside, "prlimit", f"--as={1 << 30}"]
    line = refused(daemon, "--dram=30M", f"--ssd={drive}:15T", prefix=little_address_space)
    assert "cannot make the index" in line
    assert state_of(*shm.iterdir()) == before
    assert daemon.start().dram()["blocks"] == 20


@as_root
def test_an_arena_whose_memory_cannot_be_freed_is_kept(start_daemon, start_child, small_shm):
    inside, _ = small_shm("size=100M")
    daemon = start_daemon(prefix=inside)
    writer = start_child(store_until_told, daemon.socket)
    writer.receive()
    writer.resume()
    pause_in_mid_copy(writer, daemon)
    used = daemon.dram()["used_bytes"]
    daemon.end(signal.SIGUSR1)
    assert "an engine still has the old one" in refused(
        daemon, "--dram=80M", "--page-size=32K", prefix=inside
    )
    assert daemon.start().dram()["used_bytes"] == used


def test_a_drive_is_cut_to_a_fraction_only_when_that_is_asked_for(
    start_daemon, start_engine, drive
):
    daemon = hand_on(start_daemon("--ssd", f"{drive}:20M"), start_engine)
    before = state_of(*drive.iterdir())
    line = refused(daemon, f"--ssd={drive}:2M")
    assert "it has 20 MiB, and at 2 MiB it would lose most of its blocks" in line
    assert state_of(*drive.iterdir()) == before
    smaller = start_daemon(f"--ssd={drive}:2M", "--ssd-shrink", socket=daemon.socket)
    assert f"shrinking {drive} from 20 MiB to 2 MiB" in smaller.log()
    assert (drive / "ucmd.slab").stat().st_size == 2 << 20


def test_a_refused_first_start_leaves_nothing_behind(start_daemon):
    daemon = start_daemon()
    daemon.end()
    finished = run(["prlimit", f"--fsize={1 << 20}", *UCMD, "--socket", daemon.socket, "--dram=4M"])
    assert (finished.returncode, "cannot allocate 4 MiB" in finished.stderr) == (1, True)
    assert (daemon.segments(), daemon.socket.exists()) == ([], False)


@as_root
def test_caching_goes_on_when_dev_shm_fills(start_daemon, start_engine, small_shm):
    inside, shm = small_shm("size=48M")
    daemon = start_daemon("--page-size=4K", dram="40M", prefix=inside)
    with pytest.raises(OSError, match="No space left"):
        (shm / "ballast").write_bytes(bytes(8 << 20))
    engine, keys = start_engine(daemon.socket, blocks=10_000, block_bytes=64), prompt(1, 10_000)
    assert engine.store(keys) == 10_000
    doctor = daemon.ctl("doctor")
    assert (doctor.returncode, "but /dev/shm has 0 B free" in doctor.stdout) == (0, True)
    daemon.crash_and_restart()
    eventually(lambda: engine.load(keys) == 10_000)


@as_root
def test_a_dev_shm_with_no_inodes_left_is_named(start_daemon, small_shm):
    daemon = start_daemon(dram="4M", prefix=small_shm("size=48M,nr_inodes=8")[0])
    shm = Path(f"/proc/{daemon.process.pid}/root/dev/shm")
    for number in range(os.statvfs(shm).f_ffree):
        (shm / str(number)).touch()
    doctor = daemon.ctl("doctor")
    assert (doctor.returncode, "out of inodes" in doctor.stdout) == (1, True)
    assert "out of inodes" in daemon.log()
