"""Settings are read as they were meant, or refused with the cause."""

import json
import os
from pathlib import Path

import pytest

from support.daemon import UCMCTL, run
from ucmd.backends.memory.arena_plan import StartError
from ucmd.daemon.config import load_config

DRIVES = 'ssd = ["/a:1G", "/b:1G"]'
QUOTAS = 'quota = ["llama:25%", "org/qwen3:8b:50%"]'
STORES = 'store = ["file:///a?size=1G", "file:///b?size=1G"]'
SOCKET = 'socket = "/home/me/x"'


@pytest.fixture
def read(directory, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.delenv("UNSET", raising=False)

    def read(text):
        (directory / "ucmd.toml").write_text(text)
        return load_config(directory / "ucmd.toml", {}).model_dump()

    return read


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ('quota = "llama:25%,org/qwen3:8b:50%"', QUOTAS),
        ('quota = "llama : 25 %; org/qwen3:8b:50%,"', QUOTAS),
        ('quota = ["llama:25% org/qwen3:8b:50%"]', QUOTAS),
        ('[quota]\nllama = "25%"\n"org/qwen3:8b" = "50%"', QUOTAS),
        ('ssd = "/a:1G,/b:1G"', DRIVES),
        ('ssd = "/a:1 gb /b:1073741824;"', DRIVES),
        ('ssd = """\n/a:1G\n/b:1G\n"""', DRIVES),
        ('ssd = {"/a" = "1G", "file:///b" = "1G"}', DRIVES),
        ('ssd = "$HOME/a:1G, ${HOME}/b:1G ~/c:1G"', "ssd = ['~/a:1G', '~/b:1G', '/home/me/c:1G']"),
        ('hbm = "0:8G, 1:4G"', 'hbm = ["0:8G", "1:4G"]'),
        ('store = "file:///a?size=1G,file:///b?size=1G"', STORES),
        ('socket = "$HOME/x"', SOCKET),
        ('socket = "unix:///home/me/x"', SOCKET),
        ('socket = " unix:~/x "', SOCKET),
        ('policy = " LRU"\nbacking = "SHM"', 'policy = "lru"\nbacking = "shm"'),
        ("socket_mode = 0o660", 'socket_mode = "660"'),
        ('socket_mode = "0o660"', "socket_mode = 660"),
        ("socket_group = 0", 'socket_group = "root"\nsocket_mode = "660"'),
        ('hold_seconds = "2 min"\nstore_wait = "500ms"', "hold_seconds = 120\nstore_wait = 0.5"),
        ('hold_seconds = "7s"', "hold_seconds = 7"),
        ("no_lock = true\nno-decline-stores = true", "lock = false\ndecline_stores = false"),
        ('no_lock = "no"', "lock = true"),
        ('Page-Size = "4K"', 'page_size = "4K"'),
        ('metrics = "http://[::1]:9469/metrics"', 'metrics = "[::1]:9469"'),
        ("metrics = 9469", 'metrics = "127.0.0.1:9469"'),
    ],
)
def test_a_setting_is_read_as_meant(read, typed, clean):
    assert read(typed) == read(clean) != read("")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ('quota = "llama,qwen3:50%"', "is not one MODEL:SHARE"),
        ('quota = "llama:25,qwen3:50%"', "is not one MODEL:SHARE"),
        ('quota = "llama:25 qwen3:50%"', "is not one MODEL:SHARE"),
        ('ssd = "/a,/b:1G"', "needs a size for each directory"),
        ('ssd = "/a:/b:1G"', "needs a size for each directory"),
        ('ssd = "/a:1G,/b"', "is not a size"),
        ('ssd = "/a:1,5G"', "'1,5G' is not a size"),
        ('ssd = "$UNSET/a:1G"', "has $UNSET, which is not set"),
        ('ssd = "~no-such-user/a:1G"', "a home directory that does not exist"),
        ('ssd = "s3://bucket:1G"', "is not a path"),
        ('store = "valkey://a,b"', "must have one host"),
        ('store = "file:///a?size=1G&size=2G"', "a directory is written like"),
        ('socket = "tcp://localhost:9000"', "is not a path"),
        ('socket = "localhost:9000"', "is not a path"),
        ('socket = "unix://run/x"', "is not a path"),
        ("socket = '\"/x\"'", "has quotes as part of the path"),
        ("socket_mode = 0o644", "is not one of"),
        ("socket_group = -1", "there is no group"),
        ("hold_seconds = true", "is not a time"),
        ('store_wait = "5 moons"', "is not a time"),
        ("ssd_writes_per_day = 500", "give a unit, like 500G"),
        ("lock = true\nno_lock = true", "lock is set twice"),
        ("no_lock = 7", "no_lock is true or false"),
        ('[ucmd]\ndram = "1G"', "under no [ucmd]"),
        ('\ndram =\u00a0"8G"', "line 2, column 7); retype the no-break space"),
        ("dram = \u201c8G\u201d", "retype the left double quotation mark"),
        ('metrics = "a:1,b:2"', "is not HOST:PORT"),
    ],
)
def test_a_doubtful_setting_is_refused_with_the_cause(read, typed, cause):
    with pytest.raises(StartError) as refusal:
        read(typed)
    assert cause in str(refusal.value)


def test_a_directory_may_have_what_would_otherwise_be_syntax(read, directory):
    for name in ("a$b", "a, b", "a: 1 b", "a,/b"):
        (directory / name).mkdir(parents=True)
        assert read(f"ssd = '{directory / name}:1G'")["ssd"][0][0] == str(directory / name)


def test_the_daemon_and_its_clients_read_them_alike(start_daemon, directory):
    for name in "ab":
        (directory / name).mkdir()
    (directory / "ucmd.toml").write_text(
        'ssd = "$HOME/a:1M,$HOME/b:1M"\nquota = "llama:25%,qwen3:50%"\npolicy = "LRU"\n'
        'socket_mode = 0o660\nhold_seconds = "5s"\nno_lock = true\n'
    )
    home = {"HOME": str(directory)}
    daemon = start_daemon("--config=~/ucmd.toml", env=home)
    env = {**os.environ, **home, "UCM_SOCKET": f"unix://$HOME/{daemon.socket.name}"}
    assert run([*UCMCTL, "ping", "--wait=5s"], env=env).returncode == 0
    stats = json.loads(run([*UCMCTL, "stats", "--json"], env=env).stdout)
    assert stats["quotas"] == {"llama": 0.25, "qwen3": 0.5}
    drives = [(Path(each["directory"]), each["state"]) for each in stats["ssd"]["drives"]]
    assert drives == [(directory / name, "serving") for name in "ab"]
    assert (stats["dram"]["policy"], stats["dram"]["locked"]) == ("lru", False)
    assert daemon.socket.stat().st_mode & 0o777 == 0o660
