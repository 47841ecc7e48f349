import pytest
import torch

from support.tiny_model import tiny_model
from ucmd import Client
from ucmd.ctl.private_daemon import private_daemon
from ucmd.engine_shims.transformers import CachedModel
from ucmd.ipc.wire import control


@pytest.fixture(scope="package")
def shared_socket():
    with private_daemon("--dram", "64M", "--page-size", "4K") as socket:
        yield socket


@pytest.fixture
def purge(shared_socket):
    return lambda: control.ask(shared_socket, "purge", namespaces=None)


@pytest.fixture
def client(shared_socket, purge):
    """Of an empty daemon. Its patience keeps a busy machine from causing misses."""
    purge()
    with Client(shared_socket, required=True, timeout=30) as client:
        yield client


@pytest.fixture
def cached(client):
    return CachedModel(tiny_model(num_hidden_layers=4), client)


@pytest.fixture(autouse=True)
def one_thread(cleanups):
    """On a busy machine, a tiny model's threads spend their time waiting for each other."""
    cleanups.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)
