import pytest

from engines.sglang.models import save_model
from ucmd.engine_shims.sglang import plugin


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def a_new_server():
    """The plug-in remembers an update for the life of its process, which the tests share."""
    plugin._updates.clear()


@pytest.fixture
def start_tree(daemon, model, cleanups):
    from engines.sglang.tree import Tree  # SGLang 0.5 lacks what it imports.

    def start(kind="full", model=model, socket=daemon.socket, **options):
        tree = Tree(socket, model, kind, **options)
        cleanups.callback(tree.close)
        return tree

    return start
