"""Samples and checksums of the weights that a model has in memory."""

import pytest
import torch

from support.tiny_model import tiny_model
from ucmd.engine_shims.common.weights import Weights


@pytest.fixture
def model():
    return tiny_model().requires_grad_(False)


def test_a_write_to_any_one_parameter_changes_the_sample(model):
    weights = Weights([model.to(torch.bfloat16)])
    seen = {weights.sample().result(), weights.sample().result()}
    assert len(seen) == 1
    for parameter in model.parameters():
        parameter.data *= 1.01
        seen.add(weights.sample().result())
    assert len(seen) == 1 + len(list(model.parameters()))


def test_a_replaced_tensor_or_module_counts_by_its_contents(model):
    weights, layer = Weights([model]), model.model.layers[0]
    first = weights.sample().result()
    layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight.clone()
    assert weights.sample().result() == first
    layer.mlp.up_proj.weight = torch.nn.Parameter(2 * layer.mlp.up_proj.weight)
    second = weights.sample().result()
    layer.self_attn = tiny_model(seed=1).model.layers[0].self_attn
    assert len({first, second, weights.sample().result()}) == 3


def test_a_checksum_sees_one_element_and_rows_that_trade_places(model):
    weights, table = Weights([model]), model.lm_head.weight
    digests = [weights.checksum().digest()]
    assert Weights([tiny_model()]).checksum().digest() == digests[0]
    table[100, 7] += 1e-6
    digests.append(weights.checksum().digest())
    for distance in (1, 241):
        table[[0, distance]] = table[[distance, 0]]
        digests.append(weights.checksum().digest())
    model.register_buffer("scale", torch.tensor(1.0))
    digests.append(weights.checksum().digest())
    model.scale.fill_(2.0)
    assert len({*digests, weights.checksum().digest()}) == 6


def test_tensors_of_any_layout_are_read():
    odd = torch.zeros(9001, dtype=torch.uint8)[3:].view(torch.float8_e4m3fn)
    tensors = [odd, torch.zeros(70, 90).T, torch.zeros(()), torch.zeros(5).expand(3, 5)]
    model = torch.nn.ParameterList(torch.nn.Parameter(each, False) for each in tensors)
    weights = Weights([model])
    for tensor in (odd.view(torch.uint8), tensors[1], tensors[2], tensors[3][0]):
        before = weights.sample().result(), weights.checksum().digest()
        tensor.fill_(3)
        assert weights.sample().result() != before[0]
        assert weights.checksum().digest() != before[1]


def test_weights_that_are_partly_out_of_sight_have_no_checksum(model):
    moving = model.lm_head.weight
    weights = Weights([model], ignored={moving.data_ptr()})
    sample = weights.sample().result()
    moving.zero_()
    assert weights.sample().result() == sample
    assert weights.checksum() is None
    moving.data = torch.empty(0)
    assert Weights([model]).checksum() is None
