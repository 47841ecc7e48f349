"""Network namespaces that reach each other and nothing else. Making them takes root."""

import contextlib
import ctypes
import os
import subprocess
import uuid
from typing import NamedTuple

import pytest


class Network(NamedTuple):
    name: str
    interface: str
    address: str

    def enter(self):
        """Moves the calling thread, and those that it starts."""
        with open(f"/run/netns/{self.name}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def linked_hosts():
    """Two, with a cable between them."""
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    hosts = [Network(f"ucmd-{uuid.uuid4().hex[:8]}", "cable", f"10.99.0.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            _ip(f"netns add {host.name}")
            undo.callback(_ip, f"netns delete {host.name}")
        _ip(f"-n {hosts[0].name} link add cable type veth peer cable netns {hosts[1].name}")
        for host in hosts:
            _ip(f"-n {host.name} address add {host.address}/24 dev cable")
            _ip(f"-n {host.name} link set cable up")
            _ip(f"-n {host.name} link set lo up")
        yield hosts
