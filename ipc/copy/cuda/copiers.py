"""The native copiers of one GPU, and their buffers, which are sized by the memory that is free."""

from typing import NamedTuple

from ucmd import _native
from ucmd.ipc.copy.cuda.driver import Device
from ucmd.ipc.copy.cuda.kernel import load_kernel
from ucmd.ipc.copy.gpu_memory import allocated_size
from ucmd.ipc.faults import log
from ucmd.ipc.text import format_size

BATCH_BYTES = 16 << 20  # And a staging buffer's size, where there is room.
# In each direction. One is committed and granted anew, one has the link, and one may be waiting
# for its kernel to get a turn among the engine's.
_SLOTS = 3
_SMALLEST_STAGING_BYTES = 256 << 10
_BOUNCE_BYTES = 2 << 20
_TABLE_BYTES = 2 << 20  # Room for the most runs that a layout may have, and for many tiles.


class Slot(NamedTuple):
    """Mirrors `SlotResources` in csrc/cuda/slot.h."""

    stream: int
    event: int
    staging: int
    staging_bytes: int
    bounce: int
    bounce_bytes: int
    host_table: int
    host_table_bytes: int
    device_table: int
    device_table_bytes: int


class Copiers:
    """Makes copiers. The device's context must be current."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.batched_dma = False
        self.staging_bytes = _fit_staging(device)  # With 0, they take none of the GPU's memory.
        self._kernel = load_kernel(device)
        self._multiprocessors = device.attribute("MULTIPROCESSOR_COUNT")

    def new_slots(
        self, holder: Device, count: int, staging_bytes: int, scratch_bytes: int = 0
    ) -> tuple[list[Slot], int]:
        """Also returns the address of some scratch memory, which shares their allocation."""
        each = slot_bytes(staging_bytes)
        memory = holder.allocate(count * each + scratch_bytes) if each else 0
        slots = []
        for number in range(count):
            staging = memory + number * each
            bounce = holder.allocate_pinned(_BOUNCE_BYTES + _TABLE_BYTES)
            slot = Slot(
                holder.new_stream(),
                holder.new_event(),
                staging,
                staging_bytes,
                bounce,
                _BOUNCE_BYTES,
                bounce + _BOUNCE_BYTES,
                _TABLE_BYTES,
                staging + staging_bytes,
                each - staging_bytes,
            )
            slots.append(slot)
        return slots, memory + count * each

    def on_slots(self, slots: list[Slot], default_path: _native.CudaPath) -> _native.Copier:
        # A kernel that stays on the GPU is brief, so it takes all of it. One that reaches host
        # memory lasts as long as the link needs, so it leaves the engine seven eighths.
        return _native.cuda_copier(
            self.device.ordinal,
            int(self.device.context),
            self._kernel,
            [_native.CudaSlot(*slot) for slot in slots],
            default_path,
            self.batched_dma,
            BATCH_BYTES,
            4 * self._multiprocessors,
            max(self._multiprocessors // 8, 1),
        )

    def for_queue(self, default_path: _native.CudaPath) -> _native.Copier:
        slots, _ = self.new_slots(self.device, _SLOTS, self.staging_bytes)
        return self.on_slots(slots, default_path)


def slot_bytes(staging_bytes: int) -> int:
    """What a slot has on the GPU: its staging buffer, and the start of its table."""
    return staging_bytes + min(staging_bytes // 8, _TABLE_BYTES)


def _fit_staging(device: Device) -> int:
    """The queues get half of our room. The rest is for testing, measuring and page tables."""
    room, size = device.room(), BATCH_BYTES
    while size and 2 * allocated_size(_SLOTS * slot_bytes(size)) > room // 2:
        size = size // 2 if size > _SMALLEST_STAGING_BYTES else 0
    if size < BATCH_BYTES:
        outcome = (
            f"its staging buffers are {format_size(size)} each"
            if size
            else "it copies through a bounce buffer, which is slower"
        )
        log.warning(
            "cuda:%d has only %s free, so %s; for full buffers, have the engine leave 1.2 GiB",
            device.ordinal,
            format_size(device.free_bytes()),
            outcome,
        )
    return size
