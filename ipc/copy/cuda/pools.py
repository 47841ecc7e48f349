"""Maps the daemon's GPU pools into this process."""

import contextlib
from dataclasses import dataclass

from ucmd.ipc.copy.cuda.driver import CudaError, Device, call, cu, device_uuid
from ucmd.ipc.copy.cuda.self_test import POOL_SCRATCH_BYTES, SelfTest
from ucmd.ipc.wire.control import Message


@dataclass(frozen=True)
class MappedPool:
    device: Device
    route: tuple[int, int, bool, int, int]  # As `Session.set_pools` takes it.
    cleanups: contextlib.ExitStack

    def unmap(self) -> None:
        with contextlib.suppress(CudaError), self.device.current():
            self.cleanups.close()


def can_reach(device: Device, uuid: bytes) -> bool:
    if uuid == device.uuid:
        return True
    for ordinal in range(call(cu.cuDeviceGetCount)):
        if device_uuid(ordinal) == uuid:
            return bool(
                call(cu.cuDeviceCanAccessPeer, device.handle, call(cu.cuDeviceGet, ordinal))
            )
    return False


def map_pool(test: SelfTest, pool: Message, descriptor: int, attachment_id: int) -> MappedPool:
    """Maps a pool for the test's device, and proves that the device can write and read it."""
    device, size = test.device, pool["pool_bytes"] + pool["scratch_bytes"]
    kind = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    with device.current(), contextlib.ExitStack() as undo:
        handle = call(cu.cuMemImportFromShareableHandle, descriptor, kind)
        undo.callback(cu.cuMemRelease, handle)
        address = int(call(cu.cuMemAddressReserve, size, 0, 0, 0))
        undo.callback(cu.cuMemAddressFree, address, size)
        call(cu.cuMemMap, address, size, 0, handle, 0)
        undo.callback(cu.cuMemUnmap, address, size)
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = device.ordinal
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call(cu.cuMemSetAccess, address, size, [access], 1)

        scratch = attachment_id * POOL_SCRATCH_BYTES % pool["scratch_bytes"]
        test.check_pool(address + pool["pool_bytes"] + scratch)
        home = pool["uuid"] == device.uuid
        route = (pool["place"], device.ordinal, home, address, pool["pool_bytes"])
        return MappedPool(device, route, undo.pop_all())
