"""Real strides are honoured, another layout is another namespace, and mistakes are named."""

import numpy as np
import pytest
import torch

from support.engine import prompt
from ucmd import Client, Namespace, block_layout

KEYS = prompt(1, 4)


@pytest.fixture
def client(daemon):
    with Client(daemon.socket, required=True) as client:
        yield client


VIEWS = {
    "contiguous": lambda base: base[:6],
    "K and V first": lambda base: base.transpose(0, 1),
    "heads outermost": lambda base: base.permute(2, 0, 1, 3),
    "permuted within a block": lambda base: base.permute(0, 3, 1, 2),
    "padded": lambda base: base[:, 1:5, :7, 2:],
    "every other element": lambda base: base[..., ::2],
    "one element": lambda base: base[:, 0, 0, 0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex64], ids=str)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_only_the_views_own_elements_move(client, view, dtype):
    raw = torch.randint(0, 256, (8, 9, 10, 48 * dtype.itemsize), dtype=torch.uint8)
    target, expected = torch.zeros_like(raw), torch.zeros_like(raw)
    assert client.register("m", [view(raw.view(dtype))]).store(KEYS, [5, 0, 3, 1]).wait() == 4
    assert client.register("m", [view(target.view(dtype))]).load(KEYS, [0, 1, 2, 4]).wait() == 4
    same_size = {1: torch.uint8, 2: torch.int16, 8: torch.int64}[dtype.itemsize]
    view(expected.view(same_size))[[0, 1, 2, 4]] = view(raw.view(same_size))[[5, 0, 3, 1]]
    assert torch.equal(target, expected)


def test_numpy_and_torch_share_and_blocks_may_run_backwards(client):
    array = np.random.default_rng(0).random((4, 3, 50), np.float32)[::-1]
    tensor = torch.zeros(4, 3, 50)
    assert client.register("m", [array]).store(KEYS, np.arange(4)).wait() == 4
    assert client.register("m", [tensor]).load(KEYS, torch.arange(4)).wait() == 4
    assert np.array_equal(tensor.numpy(), array)


def test_whatever_changes_the_bytes_is_another_namespace(client):
    base = np.zeros((4, 8, 8), np.float16)
    client.register("m@1", [base, base]).store(KEYS, range(4)).wait()
    assert client.register("m@1", [base[:2], base[:2]]).lookup(KEYS) == 4
    others = [
        client.register("m@2", [base, base]),
        client.register("m@1", [base, base], block_tokens=8),
        client.register("m@1", [base, base], facts={"rope": "yarn"}),
        client.register("m@1", [base.view(np.int16)] * 2),
        client.register("m@1", [base.reshape(4, 4, 16)] * 2),
        client.register("m@1", [base.transpose(0, 2, 1)] * 2),
        client.register("m@1", [np.zeros((4, 2, 8, 8), np.float16)]),
    ]
    assert [(kv.lookup(KEYS), kv.load(KEYS, range(4)).wait()) for kv in others] == [(0, 0)] * 7


def test_a_worker_with_an_undeclared_layout_is_refused(client):
    declared = Namespace("m", 16, {"rank 0": [block_layout([np.zeros((1, 4, 8), np.float16)])]})
    with pytest.raises(ValueError, match=r"float16\[8,4\].*declared as.*float16\[4,8\]"):
        client.open(declared, [np.zeros((1, 8, 4), np.float16)])


@pytest.mark.parametrize(
    ("tensors", "complaint"),
    [
        ([np.zeros((4, 8))[:, ::-1]], "tensor 0: its strides .* are negative"),
        ([np.zeros((4, 8)), torch.zeros(1, 8).expand(4, 8)], "tensor 1: .* overlap"),
        ([torch.zeros(40).unfold(0, 8, 4)], "overlap"),
        ([np.zeros((4, 8), object)], "dtype object"),
        ([np.zeros(())], "no dimensions"),
        ([np.zeros((4, 0))], "empty"),
        ([np.zeros((4, 8)), np.zeros((5, 8))], "4 to 5 blocks"),
        ([torch.eye(4).to_sparse()], "sparse"),
        ([torch.zeros(4, 8, device="meta")], "device meta"),
        ([np.zeros((1, 1 << 18), np.uint8)[:, ::2]], "131072 pieces"),
        ([np.empty((1, 2 << 30), np.uint8)], "2 GiB is over the limit"),
    ],
)
def test_an_unsupported_layout_is_refused_by_name(client, tensors, complaint):
    with pytest.raises(ValueError, match=f"^unsupported layout.*{complaint}[^\n]*$"):
        client.register("m", tensors)


@pytest.mark.parametrize("transfer", ["load", "store"])
@pytest.mark.parametrize(
    ("keys", "ids", "complaint"),
    [
        (KEYS, [0, 1, 2, 64], "block id 64 is out of range: the tensors have 64 blocks"),
        (KEYS, [0, 1, -1, 2], "block id -1 is out of range"),
        (KEYS, [0, 1, 2, 1 << 70], "is out of range"),
        (KEYS, [0, 1, 2], "4 keys but 3 block ids"),
        (KEYS, [0, 1.0, 2, 3], "position 1 must be an integer, not float"),
        (KEYS, [0, None, 2, 3], "position 1 must be an integer, not NoneType"),
        ([b"short"], [0], "16 bytes or more, not 5"),
        (["sixteen characters"], [0], "must be bytes, not str"),
    ],
)
def test_a_callers_mistake_raises_at_the_call_and_harms_nothing(
    daemon, start_engine, transfer, keys, ids, complaint
):
    engine = start_engine(daemon.socket)
    engine.store(KEYS)
    with pytest.raises((TypeError, ValueError), match=complaint):
        getattr(engine.kv, transfer)(keys, ids)
    assert engine.load(KEYS) == 4


def test_a_read_only_array_can_be_stored_but_not_loaded(client):
    kv = client.register("m", [np.frombuffer(bytes(400), np.uint8).reshape(4, 100)])
    assert kv.store(KEYS, range(4)).wait() == 4
    with pytest.raises(ValueError, match="read-only"):
        kv.load(KEYS, range(4))


def test_a_transfer_keeps_its_tensors_alive(daemon, client):
    kv = client.register("m", [np.full((4, 1 << 20), 7, np.uint8)])
    with daemon.stopped():
        kv.store(KEYS, range(4))
        del kv
    target = np.zeros((4, 1 << 20), np.uint8)
    kv = client.register("m", [target])
    kv.store(prompt(2, 1), [0]).wait()  # Stores run in order.
    assert kv.load(KEYS, range(4)).wait() == 4
    assert (target == 7).all()


def test_a_tensor_whose_memory_has_moved_is_refused(daemon):
    tensor = torch.zeros(4, 1024)
    with Client(daemon.socket) as client:
        kv = client.register("model", [tensor])
        tensor.share_memory_()
        with pytest.raises(ValueError, match="memory has moved"):
            kv.load([bytes(16)], [0])
