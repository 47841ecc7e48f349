"""What the client and its benchmarks use of torch's CUDA side, on the double of the driver.

A GPU's tensors are CPU tensors over the double's memory, which claim its device and addresses.
As in torch, each thread begins on device 0, and setting a device makes a context on it.
"""

import contextlib
import ctypes
import functools
import threading
import types
import uuid
import weakref

import numpy as np
import torch

from ucmd.ipc.copy.cuda.driver import Device, call, cu, device_uuid

_thread = threading.local()
_allocations = []  # (where it really is, its size, its address on the GPU)


@functools.cache
def library():
    loaded = ctypes.CDLL("libcuda.so.1")
    loaded.doubleBacking.restype = ctypes.c_void_p
    loaded.doubleFreeBytes.restype = loaded.doubleCount.restype = ctypes.c_long
    return loaded


@functools.cache
def context(ordinal):
    return Device(ordinal)


def bytes_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def take_memory(ordinal, size):
    if library().doubleTakeMemory(ordinal, ctypes.c_long(size)):
        raise torch.OutOfMemoryError(f"cuda:{ordinal} has no room for {size} bytes")


def allocate(ordinal, size):
    with context(ordinal).current():
        address = context(ordinal).allocate(size)
    backing = library().doubleBacking(ctypes.c_uint64(address))
    _allocations.append((backing, size, address))
    tensor = torch.from_numpy(bytes_at(backing, size)).as_subclass(GpuTensor)
    tensor.ordinal = ordinal
    return tensor


def _storage(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.untyped_storage()


def _tensors(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


class GpuTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, classes, args=(), kwargs=None):
        """A result is on its operands' GPU, and if it is new it uses that GPU's memory."""
        result = super().__torch_function__(function, classes, args, kwargs)
        operands = list(_tensors([args, list((kwargs or {}).values())]))
        ordinal = next(each.ordinal for each in operands if isinstance(each, cls))
        for made in _tensors([result]):
            made.ordinal, storage = ordinal, _storage(made)
            if all(storage.data_ptr() != _storage(each).data_ptr() for each in operands):
                take_memory(ordinal, storage.nbytes())
                weakref.finalize(storage, take_memory, ordinal, -storage.nbytes())
        return result

    @property
    def device(self):
        return torch.device("cuda", self.ordinal)

    def data_ptr(self):
        real = super().data_ptr()
        (address,) = (at + real - on for on, size, at in _allocations if 0 <= real - on < size)
        return address


def _ordinal(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return getattr(_thread, "device", 0) if index is None else index


def set_device(device):
    _thread.device = context(_ordinal(device)).ordinal


class Stream:
    def __init__(self, device=None, default=False):
        self.device = torch.device("cuda", _ordinal(device))
        self.cuda_stream = 0
        if not default:
            with context(self.device.index).current():
                self.cuda_stream = context(self.device.index).new_stream()

    def synchronize(self):
        with context(self.device.index).current():
            call(cu.cuStreamSynchronize, self.cuda_stream)

    def record_event(self):
        return self

    def wait_event(self, event):
        event.synchronize()


def current_stream(device=None):
    streams = vars(_thread).setdefault("streams", {})
    return streams.setdefault(_ordinal(device), Stream(device, default=True))


def _set_stream(stream):
    set_device(stream.device)
    _thread.streams[stream.device.index] = stream


@contextlib.contextmanager
def stream(chosen):
    """On its way out, torch sets the stream and so the device that the thread had before."""
    earlier = current_stream(chosen.device), current_stream()
    _set_stream(chosen)
    try:
        yield
    finally:
        for each in earlier:
            _set_stream(each)


def _placing(factory, addressable):
    def make(*args, device=None, pin_memory=False, **options):
        tensor = factory(*args, **options)
        if device is None or torch.device(device).type != "cuda":
            return tensor
        if not addressable:
            tensor = tensor.as_subclass(GpuTensor)
            tensor.ordinal = _ordinal(device)
            return tensor
        memory = allocate(_ordinal(device), tensor.nbytes)
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return make


@functools.cache
def install(ordinal):
    """Gives this process a GPU."""
    library().doubleAssign(ordinal)
    context(ordinal)
    vars(torch.cuda).update(
        Stream=Stream,
        stream=stream,
        current_stream=current_stream,
        set_device=set_device,
        synchronize=lambda: current_stream().synchronize(),
        device_count=lambda: call(cu.cuDeviceGetCount),
        mem_get_info=lambda device: (library().doubleFreeBytes(_ordinal(device), False), None),
        get_device_properties=lambda device: types.SimpleNamespace(
            uuid=uuid.UUID(bytes=device_uuid(_ordinal(device)))
        ),
    )


def install_factories():
    """Lets `device="cuda"` make tensors. Only zeros have an address, and they are never freed."""
    for name in ("zeros", "ones", "arange"):
        setattr(torch, name, _placing(getattr(torch, name), addressable=name == "zeros"))
