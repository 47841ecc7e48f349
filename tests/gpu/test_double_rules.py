"""The double is as strict as the other tests count on."""

import ctypes

import numpy as np


def _misuse(pipe):
    from ucmd.ipc.cuda.driver import Device, call, cu

    device, other = Device(0), Device(1)
    failures = [cu.cuMemAlloc(64)[0]]
    with device.current():
        stream, memory, pinned = (
            device.new_stream(),
            device.allocate(64),
            device.allocate_pinned(64),
        )
        pageable = np.zeros(64, np.uint8)
        failures.append(cu.cuMemcpyAsync(memory, pageable.ctypes.data, 64, stream)[0])
        failures.append(cu.cuMemcpyAsync(memory + 1, pinned, 64, stream)[0])
        failures.append(cu.cuMemcpyAsync(memory, pinned, 64, 0)[0])

        ctypes.memset(pinned, 9, 64)
        call(cu.cuMemcpyAsync, pinned, memory, 64, stream)
        before = ctypes.string_at(pinned, 1)
        call(cu.cuStreamSynchronize, stream)
        after = ctypes.string_at(pinned, 1)
    with other.current():
        failures.append(cu.cuMemcpyAsync(pinned, memory, 64, other.new_stream())[0])
    with device.current():
        call(cu.cuMemcpyAsync, pinned, memory, 64, stream)
        call(cu.cuMemFree, memory)
        failures.append(cu.cuStreamSynchronize(stream)[0])
    return all(map(int, failures)), before, after


def test_the_double_delays_work_and_rejects_misuse(start_child, violations):
    assert start_child(_misuse).receive() == (True, b"\x09", b"\x00")
    assert violations.read_text().splitlines() == [
        "cuMemAlloc_v2: no context is current",
        "cuMemcpyAsync: unregistered memory",
        "cuMemcpyAsync: runs past the end of an allocation",
        "cuMemcpyAsync: the default stream, or none",
        "cuMemcpyAsync: memory that this device has no access to",
        "cuStreamSynchronize: use after free",
    ]
    violations.write_text("")
