"""The double is as strict as the other tests count on."""

import ctypes

import numpy as np


def _misuse(pipe):
    from ucmd.ipc.copy.cuda.driver import Device, call, cu

    for ordinal in (0, 1):
        ctypes.CDLL("libcuda.so.1").doubleAssign(ordinal)
    device, other = Device(0), Device(1)
    failures = [cu.cuMemAlloc(64)[0], cu.cuDevicePrimaryCtxRetain(2)[0]]
    with device.current():
        stream, memory, pinned = (
            device.new_stream(),
            device.allocate(64),
            device.allocate_pinned(64),
        )
        pageable = np.zeros(64, np.uint8)
        failures.append(cu.cuMemcpyAsync(memory, pageable.ctypes.data, 64, stream)[0])
        failures.append(cu.cuMemcpyAsync(memory + 1, pinned, 64, stream)[0])
        failures.append(cu.cuMemAlloc(16 << 30)[0])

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
        "cuDevicePrimaryCtxRetain: a context on another process's GPU",
        "cuMemcpyAsync: unregistered memory",
        "cuMemcpyAsync: runs past the end of an allocation",
        "cuMemcpyAsync: memory that this device has no access to",
        "cuStreamSynchronize: use after free",
    ]
    violations.write_text("")


def _run_beside_a_busy_stream(pipe):
    from support.gpu import open_gpu
    from ucmd.ipc.copy.cuda.driver import Device, call, cu

    library, device = open_gpu().library, Device(0)

    def runs(stream):
        event = device.new_event()
        call(cu.cuEventRecord, event, stream)
        return any(not int(cu.cuEventQuery(event)[0]) for _ in range(9))

    with device.current():
        busy, blocking = (int(call(cu.cuStreamCreateWithPriority, 0, 0)) for _ in range(2))
        library.doubleStall(ctypes.c_void_p(busy), 600_000)
        return [runs(stream) for stream in (blocking, 0, blocking, device.new_stream())]


def test_the_default_stream_and_blocking_streams_wait_for_each_other(start_child):
    assert start_child(_run_beside_a_busy_stream).receive() == [True, False, False, True]
