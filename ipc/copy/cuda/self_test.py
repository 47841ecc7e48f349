"""Round-trips a pattern through each GPU path, so that an odd driver costs only speed."""

import ctypes
import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ucmd import _native
from ucmd._native import CudaPath
from ucmd.ipc.copy.cuda.copiers import Copiers
from ucmd.ipc.copy.cuda.driver import CudaError, call, cu, register_host_memory
from ucmd.ipc.faults import log

POOL_SCRATCH_BYTES = 4096  # What a client may use of a pool's scratch area.
_PAGE_BYTES = 4096
_TENSOR_BYTES = 64 << 10
_ARENA_BYTES = 2 << 20
_BLOCKS = 5
_STORED_IDS, _LOADED_IDS = (3, 0, 4, 1), (2, 4, 1, 0)
# (offset, block stride, length) of each run: one layout for each word size of the kernel.
_LAYOUTS = (
    ((0, 512, 256), (8192, 256, 256), (16384, 1024, 256)),
    ((4, 404, 400), (8200, 100, 100), (16396, 52, 36)),
    ((1, 401, 399), (8195, 77, 77), (16391, 13, 5)),
)


class SelfTest:
    """The device's context must be current for all of this."""

    def __init__(self, copiers: Copiers) -> None:
        self.device = device = copiers.device
        self._copiers = copiers
        if copiers.staging_bytes:
            (self._slot,), self._tensor = copiers.new_slots(device, 1, _TENSOR_BYTES, _TENSOR_BYTES)
        else:
            (self._slot,), _ = copiers.new_slots(device, 1, 0)
            self._tensor = device.allocate_pinned(_TENSOR_BYTES)
        self._pinned = device.allocate_pinned(_TENSOR_BYTES)
        descriptor = _native.create_memfd("ucmd-self-test")
        try:
            os.ftruncate(descriptor, _ARENA_BYTES)
            self._arena = _native.Mapping(descriptor, _ARENA_BYTES)
        finally:
            os.close(descriptor)

    def working_paths(self) -> list[CudaPath]:
        """Those that need a registered arena. It also turns on batched DMA if that works.

        Raises if the kernel fails, since every path but one depends on it.
        """
        self._through_arena(CudaPath.bounced)
        if not (
            self._copiers.staging_bytes and self._works("the registered arena", self._register)
        ):
            return []
        paths = [CudaPath.staged]
        if self._works("DMA to the tensors", lambda: self._through_arena(CudaPath.dma)):
            paths.append(CudaPath.dma)
        if self._works("the direct kernel", lambda: self._by_host_address(CudaPath.kernel)):
            paths.append(CudaPath.kernel)
        self._copiers.batched_dma = True
        if not self._works("batched DMA", lambda: self._by_host_address(CudaPath.dma)):
            self._copiers.batched_dma = False
        return paths

    def check_pool(self, scratch: int) -> None:
        copier = self._copiers.on_slots([self._slot], CudaPath.bounced)
        self._round_trip(copier, scratch, POOL_SCRATCH_BYTES // len(_STORED_IDS), 0)

    def _works(self, path: str, test: Callable[[], None]) -> bool:
        try:
            test()
        except RuntimeError as error:
            log.warning("cuda:%d does without %s: %s", self.device.ordinal, path, error)
            return False
        return True

    def _register(self) -> None:
        register_host_memory(self._arena.address, _ARENA_BYTES)
        self.device.hold(self._arena.address, cu.cuMemHostUnregister)
        self._through_arena(CudaPath.staged)

    def _by_host_address(self, path: CudaPath) -> None:
        # Trying it regardless would be an illegal address, which ruins the engine's context.
        if not self.device.attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
            raise CudaError("the GPU cannot use host addresses")
        self._through_arena(path)

    def _through_arena(self, path: CudaPath) -> None:
        copier = self._copiers.on_slots([self._slot], path)
        self._round_trip(copier, self._arena.address, _PAGE_BYTES, self._arena.address)

    def _round_trip(self, copier: _native.Copier, first: int, spacing: int, arena: int) -> None:
        for runs in _LAYOUTS:
            placed = [(self._tensor + at, stride, length) for at, stride, length in runs]
            layout = _native.Layout(placed, _BLOCKS)
            size = sum(length for _, _, length in runs)
            source = np.frombuffer(os.urandom(_TENSOR_BYTES), np.uint8)
            expected = np.zeros_like(source)
            for stored, loaded in zip(_STORED_IDS, _LOADED_IDS, strict=True):
                expected[_positions(runs, loaded)] = source[_positions(runs, stored)]

            for storing, ids in ((True, _STORED_IDS), (False, _LOADED_IDS)):
                _view(self._pinned, _TENSOR_BYTES)[:] = source if storing else 0
                self._copy(self._tensor, self._pinned)
                segments = [(first + n * spacing, block, 0, size) for n, block in enumerate(ids)]
                _native.cuda_queue_copy(copier, layout, storing, segments, arena)
                call(cu.cuStreamSynchronize, self._slot.stream)
            self._copy(self._pinned, self._tensor)

            # The packed form counts too, since other paths and other processes will read it.
            packed_right = not arena or all(
                np.array_equal(_view(first + n * spacing, size), source[_positions(runs, block)])
                for n, block in enumerate(_STORED_IDS)
            )
            if not (packed_right and np.array_equal(_view(self._pinned, _TENSOR_BYTES), expected)):
                raise CudaError("a test pattern came back changed")

    def _copy(self, to: int, source: int) -> None:
        call(cu.cuMemcpyAsync, to, source, _TENSOR_BYTES, self._slot.stream)
        call(cu.cuStreamSynchronize, self._slot.stream)


def _positions(runs: tuple[tuple[int, int, int], ...], block: int) -> NDArray[np.int64]:
    return np.concatenate([at + stride * block + np.arange(size) for at, stride, size in runs])


def _view(address: int, size: int) -> NDArray[np.uint8]:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
