"""Only the daemon's user, or a group that was named, can read what it keeps."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from support.daemon import UCMCTL, UCMD, run
from support.engine import prompt
from support.host import AS_NOBODY, NOBODY, as_nobody_in, as_root
from support.stores import Directory, await_serving, fetch_and_load

KEYS = prompt(1, 20)
GROUP = 54321  # It has no name.


def with_umask(mask):
    return ["sh", "-c", f'umask {mask}; exec "$@"', "sh"]


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


@pytest.mark.parametrize("mode", [0o755, 0o1777], ids=oct)
def test_records_and_drives_are_private_whatever_the_umask(
    start_daemon, start_engine, directory, drive, mode
):
    store = Directory(directory).start()
    (directory / "shared").chmod(mode)
    daemon = start_daemon("--store", store.url, "--ssd", f"{drive}:4M", prefix=with_umask(0))
    start_engine(daemon.socket).store(KEYS)
    daemon.flush()
    assert len(store.files()) == 20
    assert (modes(directory / "shared"), modes(drive)) == ({0o700, 0o600}, {0o600})


def test_a_directory_that_was_left_open_is_closed(start_daemon, directory):
    store = Directory(directory).start()
    (bucket := directory / "shared/ucmd-1/000").mkdir(parents=True)
    for folder in (bucket, bucket.parent, directory / "shared"):
        folder.chmod(0o755)
    await_serving(start_daemon("--store", store.url))
    assert modes(directory / "shared") == {0o700}


@as_root
@pytest.mark.parametrize("mode", [0o2770, 0o775], ids=oct)
def test_daemons_of_two_users_share_a_directory_through_its_group(
    start_daemon, start_engine, directory, mode
):
    directory.chmod(0o1777)
    store = Directory(directory).start()
    os.chown(directory / "shared", 0, GROUP)
    (directory / "shared").chmod(mode)
    engines = []
    for user in (NOBODY, NOBODY - 1):
        prefix = [word.replace(str(NOBODY), str(user)) for word in as_nobody_in(GROUP)]
        flags = "--store", store.url, "--store-wait=30", "--no-lock"
        daemon = await_serving(start_daemon(*flags, prefix=[*with_umask("077"), *prefix]))
        engines.append(start_engine(daemon.socket, blocks=200, block_bytes=4096))
        assert engines[-1].store(prompt(len(engines), 200)) == 200  # Some land in the same folders.
        daemon.flush()
    assert fetch_and_load(engines[0], prompt(2, 200)) == 200
    assert fetch_and_load(engines[1], prompt(1, 200)) == 200
    assert modes(directory / "shared") == {0o2770, 0o660}
    assert {path.stat().st_gid for path in store.files()} == {GROUP}


@as_root
def test_a_numeric_group_gets_in_whatever_the_umask(directory, cleanups):
    directory.chmod(0o755)
    path = directory / "run/ucmd/ucmd.sock"
    flags = "--dram=2M", f"--socket={path}", f"--socket-group={GROUP}"
    daemon = cleanups.enter_context(subprocess.Popen([*UCMD, *flags], umask=0o077))
    cleanups.callback(daemon.terminate)
    assert run([*UCMCTL, "ping", "--socket", path, "--wait=20"]).returncode == 0
    ping = [*UCMCTL, "ping", "--socket", path]
    assert [each.stat().st_mode & 0o777 for each in (path, *path.parents[:2])] == [
        0o660,
        0o755,
        0o755,
    ]
    assert run([*as_nobody_in(GROUP), *ping]).returncode == 0
    assert f"join the group {GROUP}" in run([*AS_NOBODY, *ping]).stderr


@pytest.fixture
def with_password(directory):
    """The URL of a store that needs no server, and the environment in which it is installed."""
    (metadata := directory / "locked-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: locked\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[ucmd.stores]\nlocked = ucmd.backends.shared.directory:DirectoryStore\n"
    )
    url = f"locked://:sw0rdfish@host{directory}?size=1G"
    return url, {"PYTHONPATH": f"{directory}:{os.environ.get('PYTHONPATH', '')}"}


def test_a_password_in_a_flag_is_hidden_from_ps(start_daemon, with_password):
    url, env = with_password
    daemon = await_serving(start_daemon(f"--store={url}", env=env))
    arguments = Path(f"/proc/{daemon.process.pid}/cmdline").read_text()
    assert "--store=locked://:*********@host" in arguments


def test_a_file_that_shows_a_password_to_everyone_is_named(start_daemon, directory, with_password):
    url, env = with_password
    (file := directory / "ucmd.toml").write_text(f'store = "{url}"')
    file.chmod(0o644)
    log = start_daemon("--config", file, env=env).log()
    assert f"{file} has a password, and every user may read it" in log
    assert "sw0rdfish" not in log
