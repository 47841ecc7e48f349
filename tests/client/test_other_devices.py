"""Tensors on a device that is neither a CPU nor CUDA. With no such card, CPU tensors claim one."""

import contextlib
import types

import pytest
import torch

from ucmd import Client, block_hashes


class OnXpu(torch.Tensor):
    @property
    def device(self):
        return torch.device("xpu", 0)


@pytest.fixture
def calls(monkeypatch):
    """Stands in for `torch.xpu`, and notes what is asked of its streams."""
    calls = []

    class Stream:
        def __init__(self, device):
            self.device = device

        def record_event(self):
            return self

        def wait_event(self, event):
            calls.append(event)

        def synchronize(self):
            calls.append("synchronize")

    module = types.SimpleNamespace(
        Stream=Stream,
        stream=contextlib.nullcontext,
        current_stream=Stream,
        set_device=lambda device: None,
        mem_get_info=lambda device: (8 << 30, 8 << 30),
    )
    monkeypatch.setattr(torch, "xpu", module)
    return calls


def test_its_blocks_are_those_of_a_cpu_and_wait_for_the_engines_stream(daemon, calls, caplog):
    keys, source = block_hashes(range(48), 16), torch.randn(2, 8, 16, 4).bfloat16()
    on_cpu, on_xpu = torch.zeros_like(source), torch.zeros_like(source)
    with Client(daemon.socket, required=True) as client:
        writer, reader = (
            client.register("model", list(each.as_subclass(OnXpu))) for each in (source, on_xpu)
        )
        stream = torch.xpu.Stream(torch.device("xpu", 0))
        assert writer.store(keys, [5, 0, 2], stream=stream).wait() == 3
        assert calls[:2] == [stream, "synchronize"]
        assert reader.load(keys, [1, 2, 3]).wait() == 3
        assert client.register("model", list(on_cpu)).load(keys, [1, 2, 3]).wait() == 3
        with pytest.raises(TypeError, match=r"torch\.xpu\.Stream, not int"):
            reader.load(keys, [1, 2, 3], stream=0)
    assert torch.equal(on_xpu[:, 1:4], source[:, [5, 0, 2]])
    assert torch.equal(on_xpu, on_cpu)
    assert "xpu:0 uses plain torch copies" in caplog.text


def test_a_device_with_no_streams_is_refused_by_name(daemon, calls):
    del torch.xpu.Stream
    with Client(daemon.socket) as client, pytest.raises(ValueError, match=r"no torch\.xpu\.Stream"):
        client.register("model", [torch.zeros(4, 8).as_subclass(OnXpu)])
