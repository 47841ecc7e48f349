import pytest

from support.daemon import eventually
from support.proxy import Backend, Proxy


@pytest.fixture(scope="module")
def shared():
    with Backend() as backend, Proxy("--engine", f"{backend.url}/v1/", "--max-body=1M") as proxy:
        yield backend, proxy


@pytest.fixture
def backend(shared):
    shared[0].reset()
    return shared[0]


@pytest.fixture
def proxy(shared, backend):
    shared[1].wait_until(True)
    yield shared[1]
    eventually(lambda: shared[1].health()["engines"][0]["in_flight"] == 0)


@pytest.fixture
def start_fleet(cleanups):
    def start(count):
        backends = [cleanups.enter_context(Backend()) for _ in range(count)]
        proxy = Proxy(*(f"--engine={backend.url}" for backend in backends))
        return cleanups.enter_context(proxy), backends

    return start
