"""The child process that owns one GPU's pool, so that a stuck driver cannot stall the daemon.

It makes no CUDA context, which would cost the GPU half a gigabyte.
"""

import ctypes
import os
import uuid

from ucmd.ipc.text import format_size
from ucmd.ipc.wire import control
from ucmd.worker import connect_to_daemon


def _create_pool(gpu: str, size: int) -> tuple[control.Message, int]:
    if gpu.startswith("MIG-"):  # A process sees only one MIG device, so say which.
        os.environ["CUDA_VISIBLE_DEVICES"] = f"MIG-{uuid.UUID(gpu[4:])}"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise OSError(f"pools need an NVIDIA GPU and its driver ({error})") from None
    from ucmd.ipc.copy.cuda.driver import CudaError, allocation_properties, call, cu, device_uuid

    if cu.cuInit(0)[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise CudaError("there is no such GPU that the daemon sees")
    call(cu.cuInit, 0)
    uuids = [device_uuid(ordinal) for ordinal in range(call(cu.cuDeviceGetCount))]
    ordinals = {each: ordinal for ordinal, each in enumerate(uuids)}
    ordinal = int(gpu) if gpu.isdigit() else ordinals.get(uuid.UUID(gpu[4:]).bytes, len(uuids))
    if ordinal >= len(uuids):
        raise CudaError(f"there is no such GPU among the {len(uuids)} that the daemon sees")
    properties = allocation_properties(ordinal)
    recommended = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    granule = call(cu.cuMemGetAllocationGranularity, properties, recommended)
    if size < granule:
        raise CudaError(f"the smallest pool is {format_size(granule)}")
    size -= size % granule
    # One more granule is scratch, where each client tests its mapping.
    handle = call(cu.cuMemCreate, size + granule, properties, 0)
    descriptor = call(cu.cuMemExportToShareableHandle, handle, properties.requestedHandleTypes, 0)
    return {"uuid": uuids[ordinal], "pool_bytes": size, "scratch_bytes": granule}, int(descriptor)


def main() -> None:
    daemon = connect_to_daemon()
    orders = control.receive(daemon)
    try:
        pool, memory = _create_pool(**orders)
    except ImportError:
        control.send(daemon, {"error": "cuda-bindings is missing; install ucmd's `cuda` extra"})
    except (RuntimeError, OSError) as error:
        control.send(daemon, {"error": str(error).partition("\n")[0]})
    else:
        control.send(daemon, pool, [memory])
        daemon.recv(1)  # Until the daemon has gone.


if __name__ == "__main__":
    main()
