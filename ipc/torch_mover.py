"""Moves a GPU's tensors with plain torch copies: slow, but it needs nothing of the driver."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ucmd import _native
from ucmd.ipc.faults import FaultLog
from ucmd.ipc.layout import Strided
from ucmd.ipc.mover import Groups, Mover

# Not every dtype can be indexed, and no copy may rewrite a NaN.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Job:
    groups: Groups
    ready: Any  # The event that ends the engine's earlier work.


class TorchMover(Mover):
    def __init__(self, device: str, faults: FaultLog) -> None:
        self._device = torch.device(device)
        self._streams = [torch.cuda.Stream(self._device) for _ in range(2)]  # type: ignore[no-untyped-call]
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
        try:
            with torch.inference_mode(), torch.cuda.stream(stream):
                stream.wait_event(job.ready)
                (_gather if storing else _scatter)(tensors.parts, block_ids, host)
        finally:
            stream.synchronize()


def engine_stream(device: torch.device, stream: Any) -> Any:
    """The torch stream that `stream=` stands for."""
    if stream is None:
        return torch.cuda.current_stream(device)
    if not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream must be a torch.cuda.Stream, not {type(stream).__name__}")
    if stream.device != device:
        raise ValueError(f"the stream is on {stream.device}, but the tensors are on {device}")
    return stream


def _in_memory_order(part: Strided) -> torch.Tensor:
    single = [dim for dim in range(1, len(part.shape)) if part.shape[dim] == 1]
    ordered: torch.Tensor = part.tensor.permute(0, *single, *part.memory_order)
    return ordered.view(_INTEGER_OF_SIZE.get(part.item_bytes, ordered.dtype))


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
