"""SIGHUP ends no service, and a command that it ends leaves none behind."""

import signal
import subprocess

import psutil

from support.daemon import UCMCTL, eventually
from support.engine import prompt
from support.proxy import Backend, Proxy
from support.stores import Directory, await_serving


def test_the_daemon_and_its_children_serve_on(start_daemon, start_engine, directory, drive):
    store = Directory(directory).start()
    daemon = await_serving(start_daemon("--ssd", f"{drive}:8M", "--store", store.url))
    engine = start_engine(daemon.socket)
    engine.store(prompt(1, 20))
    parent = psutil.Process(daemon.process.pid)
    children = parent.children()
    assert len(children) == 2
    for process in (parent, *children):
        process.send_signal(signal.SIGHUP)
    eventually(lambda: "not reloading: the daemon was started with no --config" in daemon.log())
    assert engine.load(prompt(1, 20)) == engine.store(prompt(2, 20)) == 20
    assert (daemon.flush()["blocks"], len(store.files())) == (40, 40)
    assert parent.children() == children
    assert not engine.client.faults


def test_the_proxy_serves_on():
    with Backend() as backend, Proxy("--engine", backend.url) as proxy:
        proxy.process.send_signal(signal.SIGHUP)
        eventually(lambda: "got SIGHUP, and serving on" in proxy.log())
        assert proxy.send({"prompt": "a"}).getresponse().status == 200


def test_a_commands_own_daemon_ends_with_it(cleanups):
    command = subprocess.Popen([*UCMCTL, "bench", "--size=32M"], stdout=subprocess.DEVNULL)
    cleanups.enter_context(command)
    cleanups.callback(command.terminate)

    def serving():
        daemons = [c for c in psutil.Process(command.pid).children() if "--socket" in c.cmdline()]
        return [each for each in daemons if each.num_threads() > 1]

    (daemon,) = eventually(serving, 60)
    command.send_signal(signal.SIGHUP)
    assert command.wait(30) == 128 + signal.SIGHUP
    assert not daemon.is_running()
