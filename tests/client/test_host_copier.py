"""Every way of copying host memory gives what numpy gives, and touches no other byte."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from support.engine import prompt
from ucmd import Client, _native

LINE = 64
GUARD_BYTES = 256


class Part(NamedTuple):
    """One tensor, whose blocks have `rows` runs of `run` bytes each."""

    run: int
    rows: int = 1


class Placing(NamedTuple):
    """How far past a cache line each tensor starts, and the gaps after its runs and blocks."""

    offset: int
    row_gap: int
    block_gap: int
    reversed: bool = False


class GuardedPool:
    """Tensors within one buffer of random bytes. All that is not a block is a guard."""

    def __init__(self, parts, placing, blocks, random):
        self._views = []
        end = 0
        for run, rows in parts:
            row_stride = run + placing.row_gap
            block_stride = rows * row_stride + placing.block_gap
            start = -(-(end + GUARD_BYTES) // LINE) * LINE + placing.offset
            self._views.append((start, (blocks, rows, run), (block_stride, row_stride, 1)))
            end = start + blocks * block_stride
        raw = np.frombuffer(bytearray(random.bytes(end + GUARD_BYTES + LINE)), np.uint8)
        self.memory = raw[-raw.ctypes.data % LINE :]
        self._step = -1 if placing.reversed else 1

    def tensors(self, memory):
        return [
            as_strided(memory[start:], shape, strides)[:: self._step]
            for start, shape, strides in self._views
        ]


PLACINGS = [
    Placing(0, 0, 0),
    Placing(16, 0, 0),
    Placing(0, LINE, LINE),
    Placing(1, 3, 7),
    Placing(63, 1, 0, reversed=True),
]
SHAPES = {
    "one byte": [Part(1)],
    "runs shorter than a line": [Part(size, 3) for size in (1, 2, 15, 16, 17, 63)],
    "runs around a line or two": [Part(size, 2) for size in (64, 65, 127, 128, 129, 191, 512)],
    "runs around a slice": [Part(size, 2) for size in (961, 1023, 1024, 1025, 1087, 2048, 2049)],
    "paged": [Part(1024)] * 64,
    "tiny runs among long ones": [Part(1), Part(40_001), Part(3, 20), Part(4096, 3)],
    "flat, over several tiles": [Part(600_011)],
}


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request, monkeypatch):
    chosen = []
    make_copier = _native.cpu_copier

    def noting_copier(threads, name):
        chosen.append(name)
        return make_copier(threads, name)

    monkeypatch.setattr(_native, "instruction_sets", lambda: [request.param])
    monkeypatch.setattr(_native, "cpu_copier", noting_copier)
    yield
    assert set(chosen) == {request.param}


def check_round_trip(client, seed, parts, source_placing, target_placing, count):
    random = np.random.default_rng(seed)
    source = GuardedPool(parts, source_placing, count + 3, random)
    target = GuardedPool(parts, target_placing, count + 5, random)
    source_ids = random.permutation(count + 3)[:count]
    target_ids = random.permutation(count + 5)[:count]
    original, expected = source.memory.copy(), target.memory.copy()
    for to, of in zip(target.tensors(expected), source.tensors(original), strict=True):
        to[target_ids] = of[source_ids]

    keys = prompt(seed, count)
    writer = client.register("model@1", source.tensors(source.memory))
    reader = client.register("model@1", target.tensors(target.memory))
    assert writer.store(keys, source_ids).wait(60) == count
    assert reader.load(keys, target_ids).wait(60) == count
    case = f"{parts}, from {source_placing} to {target_placing}"
    assert np.array_equal(target.memory, expected), case
    assert np.array_equal(source.memory, original), case


@pytest.mark.usefixtures("instruction_set")
def test_odd_sizes_strides_and_alignments(daemon):
    cases = [(parts, a, b) for parts in SHAPES.values() for a in PLACINGS for b in PLACINGS]
    with Client(daemon.socket, required=True) as client:
        for seed, case in enumerate(cases):
            check_round_trip(client, seed, *case, count=1 + seed % 4)


@pytest.mark.usefixtures("instruction_set")
def test_several_threads_share_a_transfer_over_scattered_pages(start_daemon):
    """Blocks of many sizes evict each other, so later ones are split in the middle of a run."""
    daemon = start_daemon("--page-size", "4K", dram="32M")
    random = np.random.default_rng(0)
    with Client(daemon.socket, required=True, copy_threads=4) as client:
        for seed in range(24):
            parts = [Part(*map(int, random.integers(1, (6000, 6)))) for _ in range(1 + seed % 7)]
            placings = [Placing(*map(int, random.integers(0, LINE, 3))) for _ in range(2)]
            count = min((4 << 20) // sum(run * rows for run, rows in parts), 500)
            check_round_trip(client, seed, parts, *placings, count)
    assert daemon.dram()["evicted_blocks"] > 0
