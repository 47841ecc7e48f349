"""An engine's side of a GPU: the real one, or the double's. For use in a test's child process."""

import ctypes
import logging
import os

import numpy as np

from support.engine import POISON, content
from ucmd import Client

REAL = os.environ.get("UCMD_TEST_GPU") == "real"


class RealGpu:
    def __init__(self, ordinal):
        import torch

        self._torch, self._device = torch, torch.device("cuda", ordinal)

    def allocate(self, size):
        return self._torch.zeros(size, dtype=self._torch.uint8, device=self._device)

    def upload(self, buffer, data):
        """On the current stream, without waiting."""
        buffer.copy_(self._torch.from_numpy(data).pin_memory(), non_blocking=True)

    def download(self, buffer):
        return buffer.cpu().numpy()

    def stall(self, seconds):
        self._torch.cuda._sleep(int(seconds * 2e9))


class DoubleGpu:
    def __init__(self, ordinal):
        from gpu.double import torch_cuda

        torch_cuda.install(ordinal)
        self._torch, self._device = torch_cuda, torch_cuda.context(ordinal)
        self.library = torch_cuda.library()
        self._pinned = {}

    @property
    def _stream(self):
        return self._torch.current_stream(self._device.ordinal)

    def allocate(self, size):
        buffer = self._torch.allocate(self._device.ordinal, size)
        with self._device.current():
            self._pinned[buffer.data_ptr()] = self._device.allocate_pinned(size)
        return buffer

    def upload(self, buffer, data):
        from ucmd.ipc.copy.cuda.driver import call, cu

        address, pinned = buffer.data_ptr(), self._pinned[buffer.data_ptr()]
        self._torch.bytes_at(pinned, len(data))[:] = data
        with self._device.current():
            call(cu.cuMemcpyAsync, address, pinned, len(data), self._stream.cuda_stream)

    def download(self, buffer):
        self._stream.synchronize()
        return buffer.numpy().copy()

    def stall(self, seconds):
        with self._device.current():
            self.library.doubleStall(ctypes.c_void_p(self._stream.cuda_stream), int(1000 * seconds))

    def free_bytes(self, least=False):
        """What the GPU has free now, or the least that it ever had."""
        return self.library.doubleFreeBytes(self._device.ordinal, least)

    def leave_free(self, size):
        self._torch.take_memory(self._device.ordinal, self.free_bytes() - size)

    def count(self, name):
        return self.library.doubleCount(name.encode())


def open_gpu(ordinal=0):
    return (RealGpu if REAL else DoubleGpu)(ordinal)


def capture_log():
    """A list that gets each line that the client logs from now on."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ucmd").addHandler(handler)
    logging.getLogger("ucmd").setLevel(logging.INFO)
    return lines


def await_registration(client):
    assert client._runtime.gpu_access.tests, "the client fell back to torch copies"
    if registration := client._runtime.gpu_access.registration:
        assert registration.over.wait(60)


class GpuEngine:
    """Like `Engine`, with which it shares entries, but with its pool on a GPU."""

    def __init__(
        self, socket, blocks=64, block_bytes=64 << 10, ordinal=0, registered=True, free_bytes=None
    ):
        self.gpu, self.log = open_gpu(ordinal), capture_log()
        self.blocks, self.block_bytes, self._layers = blocks, block_bytes, 4
        self.buffer = self.gpu.allocate(blocks * block_bytes)
        layers = self.buffer.view(self._layers, blocks, -1)
        if free_bytes is not None:
            self.gpu.leave_free(free_bytes)
        self.client = Client(socket, timeout=30)
        self.kv = self.client.register("model@1", list(layers))
        self._random = np.random.default_rng(blocks)
        if registered:
            await_registration(self.client)

    def ids(self, count):
        return self._random.permutation(self.blocks)[:count]

    def fill(self, keys=(), ids=()):
        """Poisons every other block. The copy is only queued, as an engine's work would be."""
        host = np.full((self.blocks, self.block_bytes), POISON, np.uint8)
        host[list(ids)] = content(keys, self.block_bytes)
        by_layer = host.reshape(self.blocks, self._layers, -1).transpose(1, 0, 2)
        self.gpu.upload(self.buffer, by_layer.reshape(-1))

    def read(self):
        by_layer = self.gpu.download(self.buffer).reshape(self._layers, self.blocks, -1)
        return by_layer.transpose(1, 0, 2).reshape(self.blocks, -1)

    def store(self, keys):
        ids = self.ids(len(keys))
        self.fill(keys, ids)
        return self.kv.store(keys, ids).wait(60)

    def load(self, keys):
        ids = self.ids(len(keys))
        self.fill()
        count = self.kv.load(keys, ids).wait(60)
        blocks = self.read()
        assert np.array_equal(blocks[ids[:count]], content(keys[:count], self.block_bytes))
        assert (np.delete(blocks, ids, axis=0) == POISON).all()
        return count


class RemoteGpuEngine:
    """A GpuEngine in a child process, driven one call at a time."""

    def __init__(self, start_child, socket, **options):
        self.child = start_child(_serve, socket, options)

    def __call__(self, function, *arguments):
        """Calls a method by name, or `function(engine, *arguments)`."""
        self.child.resume((function, arguments))
        return self.child.receive()

    def log(self):
        return "\n".join(self(_log))


def _log(engine):
    return engine.log


def _serve(pipe, socket, options):
    engine = GpuEngine(socket, **options)
    while True:
        function, arguments = pipe.recv()
        function = getattr(GpuEngine, function) if isinstance(function, str) else function
        pipe.send(("value", function(engine, *arguments)))
