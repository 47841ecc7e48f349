import pytest
import torch


@pytest.fixture
def one_thread(request, cleanups):
    """On a busy machine, a tiny model's threads spend their time waiting for each other."""
    if "smollm2" not in request.node.name:
        cleanups.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
