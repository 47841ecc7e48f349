"""Starting and stopping `ucmctl proxy`."""

import signal
import sys
import threading

import pytest
from typer.testing import CliRunner

from support.daemon import UCMCTL, eventually, run
from support.proxy import chat
from ucmd.ctl.main import app


@pytest.mark.parametrize("signals", [1, 2])
def test_one_signal_lets_replies_end_and_a_second_does_not(start_fleet, signals):
    proxy, (backend,) = start_fleet(1)
    stopping = threading.Event()
    backend.answer = lambda exchange: stopping.wait(20) and exchange.reply(b"late")
    connection = proxy.send(chat("a"))
    eventually(lambda: backend.received)
    proxy.process.terminate()
    eventually(lambda: "stopping" in proxy.log())
    if signals == 2:
        proxy.process.send_signal(signal.SIGINT)
        assert proxy.process.wait(10) == -signal.SIGINT
    stopping.set()
    if signals == 1:
        assert connection.getresponse().read() == b"late"
        assert proxy.process.wait(10) == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--engine=ftp://a", "--engine: 'ftp://a' is not a URL; write it like"),
        ("--engine=a:port", "'a:port' is not a URL"),
        ("--engine=a..b", "'a..b' is not a URL"),
        ("--engine=a b", "'a b' is not a URL"),
        ("--prefill=a,", "--prefill: '' is not a URL"),
        ("--decode=http://localhost:1/v1", "http://localhost:1 is given twice"),
        ("--engine=http://me:secret@a", "cannot have a user, a password"),
        ("--engine=http://me:secret,x@a", "cannot have a user, a password"),
        ("--load-bound=0.9", "--load-bound must be from 1 to 1000, not 0.9"),
        ("--load-bound=nan", "--load-bound must be"),
        ("--prefill-timeout=0", "--prefill-timeout must be over 0"),
        ("--max-body=big", "--max-body: 'big' is not a size"),
        ("--max-body=0", "--max-body cannot be 0"),
        ("--host=", "--host is empty"),
    ],
)
def test_a_bad_flag_is_named(flag, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ucmd.proxy.run", None)  # So that nothing can start.
    error = CliRunner().invoke(app, ["proxy", "--engine=localhost:1", flag]).exception
    assert isinstance(error, ValueError)
    assert message in str(error)
    assert "secret" not in str(error)


def test_a_port_in_use_gets_one_line(backend):
    result = run([*UCMCTL, "proxy", "--engine", backend.url, "--port", backend.server_port])
    assert result.returncode == 1
    assert result.stderr == (
        f"ucmctl: cannot listen on 127.0.0.1 port {backend.server_port}: "
        "Address already in use; change --host or --port\n"
    )


def test_without_the_extra_ucmctl_starts_and_names_the_fix(backend):
    script = (
        "import sys; sys.modules.update(aiohttp=None, msgspec=None, uvloop=None); "
        "from ucmd.ctl.main import main; main()"
    )
    result = run([sys.executable, "-c", script, "proxy", "--engine", backend.url])
    assert result.returncode == 1
    assert result.stderr == "ucmctl: the proxy needs uvloop; pip install 'ucmd[proxy]'\n"
