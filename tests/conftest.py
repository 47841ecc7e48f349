import contextlib
import itertools
import os
import signal
import tempfile
from pathlib import Path

import pytest

from support.child import Child
from support.daemon import Daemon
from support.drives import Drive, NoFuse
from support.engine import Engine
from support.splits import SplitEngine
from ucmd import Client

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
os.environ.pop("UCM_SOCKET", None)
# A background job starts with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cleanups():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def directory(cleanups):
    """Short enough for a socket's path, which pytest's own may not be."""
    return Path(cleanups.enter_context(tempfile.TemporaryDirectory(prefix="ucmd-test-")))


@pytest.fixture
def start_daemon(directory, cleanups):
    numbers = itertools.count()

    def start(*flags, dram="64M", socket=None, **options):
        socket = socket or directory / f"{next(numbers)}.sock"
        daemon = Daemon(socket, [*(["--dram", dram] if dram else []), *flags], **options)
        cleanups.callback(daemon.clean_up)
        return daemon.start()

    return start


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def client(daemon):
    with Client(daemon.socket, required=True) as client:
        yield client


@pytest.fixture
def drive(directory):
    (directory / "drive").mkdir()
    return directory / "drive"


@pytest.fixture
def start_drive(directory, cleanups):
    drives = []

    def start():
        try:
            drives.append(Drive(directory / f"drive-{len(drives)}"))
        except NoFuse as reason:
            pytest.skip(str(reason))
        cleanups.callback(drives[-1].close)
        return drives[-1]

    yield start
    for each in drives:  # Before the daemons are stopped.
        each.heal()


@pytest.fixture
def faulty_drive(start_drive):
    return start_drive()


@pytest.fixture
def start_engine(cleanups):
    def start(socket, **options):
        engine = Engine(socket, **options)
        cleanups.callback(engine.client.close)
        return engine

    return start


@pytest.fixture
def start_split(cleanups):
    def start(daemon, *arguments, **options):
        engine = SplitEngine(daemon.socket, *arguments, **options)
        cleanups.callback(engine.client.close)
        return engine

    return start


@pytest.fixture
def start_method():
    return "spawn"


@pytest.fixture
def start_child(cleanups, start_method):
    def start(function, *arguments):
        child = Child(function, *arguments, start_method=start_method)
        cleanups.callback(child.kill)
        return child

    return start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every real part must be there, so a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
