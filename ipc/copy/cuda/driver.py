"""Checked calls of the CUDA driver. Its runtime would leave errors for torch to trip over."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from ucmd.ipc.copy import gpu_memory

__all__ = [
    "CudaError",
    "Device",
    "allocation_properties",
    "call",
    "cu",
    "device_uuid",
    "register_host_memory",
]


class CudaError(RuntimeError):
    pass


def call(function: Callable[..., Any], *arguments: object) -> Any:
    status, *values = function(*arguments)
    if int(status):
        raise CudaError(f"{function.__name__}: {status.name}")
    return values[0] if values else None


def device_uuid(ordinal: int) -> bytes:
    """The one name of a GPU that holds in every process, whatever CUDA_VISIBLE_DEVICES says."""
    # In CUDA 12, only the second version tells a MIG device from the GPU that it is part of.
    get_uuid = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)
    return bytes(call(get_uuid, call(cu.cuDeviceGet, ordinal)).bytes)


def allocation_properties(ordinal: int) -> Any:
    """GPU memory that can be passed on as a descriptor, and lives until its last user is gone."""
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    properties.requestedHandleTypes = (
        cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    )
    return properties


class Device:
    """A GPU's primary context, which the engine uses too, and what we hold in it."""

    def __init__(self, ordinal: int) -> None:
        call(cu.cuInit, 0)
        self.ordinal = ordinal
        self.handle = call(cu.cuDeviceGet, ordinal)
        self.uuid = device_uuid(ordinal)
        self.context = call(cu.cuDevicePrimaryCtxRetain, self.handle)
        self.taken_bytes = 0  # Of its memory, by our buffers and page tables.
        self._held = contextlib.ExitStack()

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self.handle))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Like ContextScope in csrc/cuda/driver.h, which says why the capture mode is relaxed."""
        call(cu.cuCtxPushCurrent, self.context)
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _, earlier_mode = cu.cuThreadExchangeStreamCaptureMode(relaxed)
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(earlier_mode)
            cu.cuCtxPopCurrent()

    def hold(self, resource: Any, release: Callable[[Any], object]) -> int:
        """Keeps a resource until `close`, and returns its handle or address."""
        self._held.callback(release, resource)
        return int(resource)

    def free_bytes(self) -> int:
        with self.current():
            return int(call(cu.cuMemGetInfo))

    def room(self) -> int:
        """How much more of its memory we may take now."""
        return gpu_memory.our_share(self.free_bytes() + self.taken_bytes) - self.taken_bytes

    def allocate(self, size: int) -> int:
        address = self.hold(call(cu.cuMemAlloc, size), cu.cuMemFree)
        self.taken_bytes += gpu_memory.allocated_size(size)
        return address

    def allocate_pinned(self, size: int) -> int:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        return self.hold(call(cu.cuMemHostAlloc, size, flags), cu.cuMemFreeHost)

    def new_stream(self) -> int:
        """Independent of the engine's streams, and ahead of them when its brief kernels wait."""
        _, _, highest = cu.cuCtxGetStreamPriorityRange()
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return self.hold(call(cu.cuStreamCreateWithPriority, flags, highest), cu.cuStreamDestroy)

    def new_event(self, timing: bool = False) -> int:
        flags = 0 if timing else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self.hold(call(cu.cuEventCreate, flags), cu.cuEventDestroy)

    def close(self) -> None:
        with contextlib.suppress(CudaError), self.current():
            self._held.close()
        cu.cuDevicePrimaryCtxRelease(self.handle)


def register_host_memory(address: int, size: int) -> None:
    """Lets every GPU of this process reach the memory. A context must be current."""
    flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    call(cu.cuMemHostRegister, address, size, flags)
