"""Compiles the gather/scatter kernel for the GPU at hand, which takes a tenth of a second."""

import functools

from cuda.bindings import nvrtc

from ucmd import _native
from ucmd.ipc.copy.cuda.driver import CudaError, Device, call, cu


@functools.cache
def compile_kernel(architecture: str) -> bytes:
    """Machine code for an architecture such as `sm_90`."""
    program = call(
        nvrtc.nvrtcCreateProgram,
        _native.KERNEL_SOURCE.encode(),
        b"copy_kernel.cu",
        1,
        [_native.ADDRESSING_SOURCE.encode()],
        [b"client/addressing.h"],
    )
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise CudaError(f"NVRTC failed for {architecture}: {log[:-1].decode().strip()}")
        code = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, code)
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def load_kernel(device: Device) -> int:
    """Returns the function's handle. The device's context must be current."""
    major, minor = (device.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    module = call(cu.cuModuleLoadData, compile_kernel(f"sm_{major}{minor}"))
    device.hold(module, cu.cuModuleUnload)
    return int(call(cu.cuModuleGetFunction, module, b"ucmd_copy"))
