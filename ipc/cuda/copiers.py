"""The native copiers of one GPU: their buffers, and the settings that choose their paths."""

from typing import NamedTuple

from ucmd import _native
from ucmd.ipc.cuda.driver import Device
from ucmd.ipc.cuda.kernel import load_kernel

NEVER = 1 << 62
STAGING_BYTES = 32 << 20
SLOTS = 2  # One is copied while the other is committed and granted anew.
_BOUNCE_BYTES = 4 << 20
_TABLE_BYTES = 2 << 20  # Room for the most runs that a layout may have, and for many tiles.


class Tuning(NamedTuple):
    """Mirrors `Tuning` in csrc/cuda/cuda_copier.h."""

    batched_dma: bool = True
    dma_from_piece_bytes: int = 512 << 10
    direct_below_bytes: int = 1 << 20
    device_blocks: int = 512
    host_blocks: int = 16


DEFAULT_TUNING = Tuning()


class Copiers:
    """Makes copiers. The device's context must be current."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._kernel = load_kernel(device)

    def new_slot(self, staging_bytes: int) -> _native.CudaSlot:
        device = self.device
        bounce_bytes = min(_BOUNCE_BYTES, staging_bytes)
        staging = device.allocate(staging_bytes + _TABLE_BYTES)
        bounce = device.allocate_pinned(bounce_bytes + _TABLE_BYTES)
        return _native.CudaSlot(
            device.new_stream(),
            device.new_event(),
            staging,
            staging_bytes,
            bounce,
            bounce_bytes,
            bounce + bounce_bytes,
            staging + staging_bytes,
            _TABLE_BYTES,
        )

    def on_slots(self, slots: list[_native.CudaSlot], tuning: Tuning) -> _native.Copier:
        device = self.device
        return _native.cuda_copier(device.ordinal, int(device.context), self._kernel, slots, tuning)

    def for_lane(self, tuning: Tuning) -> _native.Copier:
        return self.on_slots([self.new_slot(STAGING_BYTES) for _ in range(SLOTS)], tuning)
