"""Chooses the path between the arena and the tensors by timing each, and remembers the choice."""

import contextlib
import json
import os
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ucmd import _native
from ucmd._native import CudaPath
from ucmd.ipc.copy.cuda.copiers import Copiers, slot_bytes
from ucmd.ipc.copy.cuda.driver import Device, call, cu
from ucmd.ipc.copy.gpu_memory import allocated_size
from ucmd.ipc.faults import log

CANDIDATES: tuple[CudaPath, ...] = (CudaPath.staged, CudaPath.dma, CudaPath.kernel)
_METHOD = 1  # A change to a path or to the timing makes what was remembered void.
_REMEMBERED_SECONDS = 7 * 24 * 3600  # The host may have been busy when it was measured.
_TRIES = 3
_SIZE_STEP = 4
_MOST_RUNS = 1024
_MOST_BLOCKS = 4096  # As in a grant.
_BRIEF_MILLISECONDS = 1.0

PathsBySize = list[tuple[int, CudaPath]]  # As in csrc/cuda/cuda_copier.h.


class Shape(NamedTuple):
    """Mirrors `Shape` in csrc/cuda/cuda_copier.h."""

    runs: int
    run_bytes: int
    word_bytes: int


class PathChooser:
    def __init__(self, copiers: Copiers, working: list[CudaPath]) -> None:
        self._copiers = copiers
        self._paths = [path for path in CANDIDATES if path in working]
        self.default = self._paths[0] if self._paths else CudaPath.bounced
        self._chosen: dict[Shape, list[PathsBySize]] = {}

    def choose(self, layout: _native.Layout) -> list[PathsBySize]:
        """For loads and for stores, or nothing if the default must do."""
        shape = Shape(*_native.cuda_shape(layout))
        if len(self._paths) > 1 and shape not in self._chosen:
            try:
                self._chosen[shape] = self._recall(shape) or self._measure(shape)
            except RuntimeError as error:
                self._chosen[shape] = []
                ordinal = self._copiers.device.ordinal
                log.warning("cuda:%d could not time its copy paths: %s", ordinal, error)
        return self._chosen.get(shape, [])

    def _measure(self, shape: Shape) -> list[PathsBySize]:
        with contextlib.closing(Device(self._copiers.device.ordinal)) as holder, holder.current():
            timer = _Timer(self._copiers, holder, shape)
            chosen = [timer.best_paths(self._paths, storing) for storing in (False, True)]
        with contextlib.suppress(OSError):
            self._remember(shape, chosen)
        return chosen

    def _record(self, shape: Shape) -> Path:
        """Its name has all that the choice depends on. Two GPUs of one model may differ in link."""
        copiers = self._copiers
        facts = [_METHOD, copiers.device.uuid.hex(), call(cu.cuDriverGetVersion), *shape]
        facts += [copiers.staging_bytes, copiers.batched_dma, *(path.name for path in self._paths)]
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(home, "ucmd", "gpu-paths", "-".join(map(str, facts)) + ".json")

    def _recall(self, shape: Shape) -> list[PathsBySize] | None:
        record, paths = self._record(shape), {path.name: path for path in self._paths}
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, OverflowError):
            loads, stores = (
                [(int(size), paths[name]) for size, name in steps]
                for steps in json.loads(record.read_text())
            )
            if _is_fresh(record) and all(0 <= size < 1 << 32 for size, _ in loads + stores):
                return [loads, stores]
        return None

    def _remember(self, shape: Shape, chosen: list[PathsBySize]) -> None:
        record = self._record(shape)
        if not record.is_absolute():  # The user has no home.
            return
        record.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=record.parent, delete=False) as draft:
            json.dump([[(size, path.name) for size, path in steps] for steps in chosen], draft)
        os.replace(draft.name, record)
        for other in record.parent.iterdir():
            if not _is_fresh(other):
                other.unlink()


def _is_fresh(record: Path) -> bool:
    return abs(time.time() - record.stat().st_mtime) < _REMEMBERED_SECONDS


class _Timer:
    """Copies shuffled blocks of a shape in memory of its own, since the engine's are in use."""

    def __init__(self, copiers: Copiers, holder: Device, shape: Shape) -> None:
        size = copiers.staging_bytes
        shift = shape.word_bytes % 16  # It makes the kernel use words of that size.
        if allocated_size(slot_bytes(size) + size + shift) > copiers.device.room():
            raise RuntimeError("it has too little free memory")
        self._copiers = copiers
        (self._slot,), tensor = copiers.new_slots(holder, 1, size, size + shift)
        self._arena = holder.allocate_pinned(size)
        self._start, self._end = holder.new_event(timing=True), holder.new_event(timing=True)

        run_bytes = min(shape.run_bytes, size // 2)
        runs = min(shape.runs, size // 2 // run_bytes, _MOST_RUNS)
        self._block_bytes = runs * run_bytes
        self._spacing = max(self._block_bytes, 4096)
        blocks = min(size // self._spacing, _MOST_BLOCKS)
        self._ids = random.Random(0).sample(range(blocks), blocks)
        starts = (tensor + shift + number * blocks * run_bytes for number in range(runs))
        self._layout = _native.Layout([(at, run_bytes, run_bytes) for at in starts], blocks)

    def best_paths(self, paths: list[CudaPath], storing: bool) -> PathsBySize:
        counts = [len(self._ids)]
        while counts[-1] >= _SIZE_STEP:
            counts.append(counts[-1] // _SIZE_STEP)
        chosen: PathsBySize = []
        for count in reversed(counts):
            costs = {path: self._cost(path, storing, count) for path in paths}
            best = min(costs, key=costs.__getitem__)
            if not chosen or chosen[-1][1] != best:
                # The change comes half-way, by ratio, from the size before.
                chosen.append((count * self._block_bytes // 2 if chosen else 0, best))
            # What is far behind and no longer brief would only waste time at the next size.
            hopeless = max(_SIZE_STEP * costs[best], _BRIEF_MILLISECONDS)
            paths = [path for path in paths if costs[path] <= hopeless]
        return chosen

    def _cost(self, path: CudaPath, storing: bool, count: int) -> float:
        """The time that a copy takes, plus the time that its kernel holds up the engine's."""
        milliseconds = self._time(path, storing, count, self._arena)
        if path == CudaPath.kernel:
            return 2 * milliseconds
        if path == CudaPath.staged:
            return milliseconds + self._time(path, storing, count, arena=0)
        return milliseconds

    def _time(self, path: CudaPath, storing: bool, count: int, arena: int) -> float:
        """With no arena, it times the kernel alone, between the staging buffer and the tensors."""
        copier, stream = self._copiers.on_slots([self._slot], path), self._slot.stream
        first = arena or self._slot.staging
        segments = [
            (first + position * self._spacing, block, 0, self._block_bytes)
            for position, block in enumerate(self._ids[:count])
        ]
        times = []
        for _ in range(_TRIES):
            # The stream is idle, so the first event is stamped at once, and queueing counts too.
            call(cu.cuEventRecord, self._start, stream)
            _native.cuda_queue_copy(copier, self._layout, storing, segments, arena)
            call(cu.cuEventRecord, self._end, stream)
            call(cu.cuStreamSynchronize, stream)
            times.append(float(call(cu.cuEventElapsedTime, self._start, self._end)))
        return min(times)
