"""Moves any device's tensors with plain torch copies: slow, but it needs nothing of a driver."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ucmd import _native
from ucmd.ipc.copy import gpu_memory
from ucmd.ipc.copy.queues import DeviceQueues, Groups
from ucmd.ipc.copy.strided import Strided
from ucmd.ipc.faults import FaultLog

# Not every dtype can be indexed, and no copy may rewrite a NaN.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CALLS = ("Stream", "stream", "current_stream", "set_device", "mem_get_info")
_SEGMENT_BYTES = 20 << 20  # What torch's allocator may add to the memory that it is asked for.
_TEMPORARIES = 3  # How many copies of a block are on the GPU at once, at most.


@dataclass
class _Job:
    groups: Groups
    ready: Any  # The event that ends the engine's earlier work.


class TorchQueues(DeviceQueues):
    def __init__(self, device: str, faults: FaultLog) -> None:
        self._device = torch.device(device)
        self._module = _module_of(self._device)
        self._streams = [self._module.Stream(self._device) for _ in range(2)]
        free_bytes, _ = self._module.mem_get_info(self._device)
        # Torch keeps what a stream has used, so each of the two may use half of our share.
        self._room = max(gpu_memory.our_share(free_bytes) // 2 - _SEGMENT_BYTES, 0)
        self._gates = itertools.count(1)
        self._jobs: weakref.WeakValueDictionary[int, _Job] = weakref.WeakValueDictionary()
        super().__init__(
            _native.packed_copier(self._move), _native.packed_copier(self._move), faults
        )

    def _gate(self, storing: bool, groups: Groups, stream: Any) -> tuple[int, object]:
        gate = next(self._gates)
        job = self._jobs[gate] = _Job(groups, engine_stream(self._device, stream).record_event())
        return gate, job

    def _move(
        self, gate: int, storing: bool, group: int, block_ids: list[int], buffer: memoryview
    ) -> None:
        job, stream = self._jobs[gate], self._streams[storing]
        tensors = job.groups[group]
        assert tensors is not None
        host = torch.frombuffer(buffer, dtype=torch.uint8).view(len(block_ids), -1)
        at_once = self._room // (_TEMPORARIES * host.shape[1])
        # A thread begins on device 0, and leaving the stream would make a context there.
        self._module.set_device(self._device)
        try:
            with torch.inference_mode(), self._module.stream(stream):
                stream.wait_event(job.ready)
                if at_once:
                    move = _gather if storing else _scatter
                    for first in range(0, len(block_ids), at_once):
                        some = slice(first, first + at_once)
                        move(tensors.parts, block_ids[some], host[some])
                else:
                    _copy_each_run(tensors.parts, block_ids, host, storing)
        finally:
            stream.synchronize()


def is_rocm() -> bool:
    """Whether torch's `cuda` devices are AMD's."""
    return bool(torch.version.hip)


def engine_stream(device: torch.device, stream: Any) -> Any:
    """The torch stream that `stream=` stands for."""
    module = _module_of(device)
    if stream is None:
        return module.current_stream(device)
    if not isinstance(stream, module.Stream):
        kind = type(stream).__name__
        raise TypeError(f"stream must be a torch.{device.type}.Stream, not {kind}")
    if stream.device != device:
        raise ValueError(f"the stream is on {stream.device}, but the tensors are on {device}")
    return stream


def _module_of(device: torch.device) -> Any:
    """Such as `torch.cuda`, `torch.xpu` or `torch.npu`, which all have the same calls."""
    module = getattr(torch, device.type, None)
    if missing := [name for name in _CALLS if not hasattr(module, name)]:
        raise ValueError(
            f"cannot copy on {device}, since there is no torch.{device.type}.{missing[0]}"
        )
    return module


def _in_memory_order(part: Strided) -> torch.Tensor:
    single = [dim for dim in range(1, len(part.shape)) if part.shape[dim] == 1]
    ordered: torch.Tensor = part.tensor.permute(0, *single, *part.memory_order)
    return ordered.view(_INTEGER_OF_SIZE.get(part.item_bytes, ordered.dtype))


def _copy_each_run(
    parts: list[Strided], block_ids: list[int], host: torch.Tensor, storing: bool
) -> None:
    """The slowest way, but it needs no memory on the GPU."""
    pieces = torch.split(host, [part.block_bytes for part in parts], dim=1)
    for part, piece in zip(parts, pieces, strict=True):
        outer, run_bytes = part.split()
        rest = [dim for dim in range(1, len(part.shape)) if dim not in part.memory_order]
        ordered = part.tensor.permute(0, *part.memory_order, *rest)
        places = itertools.product(block_ids, *(range(part.shape[dim]) for dim in outer))
        packed_runs = (run for block in piece for run in block.split(run_bytes))
        for place, packed in zip(places, packed_runs, strict=True):
            run = ordered[place].as_strided([run_bytes // part.item_bytes], [1]).view(torch.uint8)
            to, source = (packed, run) if storing else (run, packed)
            to.copy_(source)


def _gather(parts: list[Strided], block_ids: list[int], host: torch.Tensor) -> None:
    views = [_in_memory_order(part) for part in parts]
    ids = views[0].new_tensor(block_ids, dtype=torch.int64)
    pieces = [view[ids].contiguous().view(len(block_ids), -1).view(torch.uint8) for view in views]
    host.copy_(torch.cat(pieces, dim=1))


def _scatter(parts: list[Strided], block_ids: list[int], host: torch.Tensor) -> None:
    views = [_in_memory_order(part) for part in parts]
    ids = views[0].new_tensor(block_ids, dtype=torch.int64)
    packed = views[0].new_empty(host.shape, dtype=torch.uint8).copy_(host)
    pieces = torch.split(packed, [part.block_bytes for part in parts], dim=1)
    for view, piece in zip(views, pieces, strict=True):
        aligned = piece.reshape(-1).clone()
        view[ids] = aligned.view(view.dtype).view(-1, *view.shape[1:])
