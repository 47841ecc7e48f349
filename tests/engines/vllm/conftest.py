import itertools
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest

from engines.vllm.engine import Engine
from engines.vllm.host import Host
from engines.vllm.models import KINDS, save_model, tokens


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(900))  # A test may have to start several engines.
            item.add_marker(pytest.mark.xdist_group(_shared_engines(item)))


def _shared_engines(item):
    """Tests that use the same engines run in the same process, so that those start once."""
    if "pair" in item.fixturenames:
        return item.callspec.params["pair"]
    return item.path.stem


@pytest.fixture
def host():
    with Host() as host:
        yield host


@pytest.fixture
def fresh(request):
    """Makes prompts that no test has used, and the same ones in every run."""
    seeds = itertools.count(zlib.crc32(request.node.name.encode()))
    return lambda count: tokens(count, next(seeds))


class Pair(NamedTuple):
    """Two engines of one model, on vLLM's default cache settings. The second has a small pool."""

    kind: str
    host: Host
    first: Engine
    second: Engine


@pytest.fixture(scope="session", params=KINDS)
def pair(request):
    kind = KINDS[request.param]
    with Host() as host:
        model = save_model(request.param, host.directory / "model")
        first = host.launch(model, **kind.settings)
        second = host.launch(model, num_gpu_blocks_override=kind.small_pool, **kind.settings)
        yield Pair(request.param, host, first.wait_until_started(), second.wait_until_started())
