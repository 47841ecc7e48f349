"""What the samples of each stored format hold."""

from pathlib import Path

import numpy as np

from support.engine import prompt
from ucmd import Client
from ucmd.backends.memory.segments import NamedSegments

SAMPLES = Path(__file__).parents[1] / "samples"
BLOCKS, BLOCK_BYTES = 3, 5000


def shm_prefix(socket):
    return str(NamedSegments(socket).lock_prefix).removesuffix("lock-")


def compressible():
    return (np.arange(BLOCKS * 20_001) % 251).astype(np.uint16).reshape(BLOCKS, -1)


def load_compressible(daemon):
    with Client(daemon.socket, timeout=10) as client:
        kv = client.register("compressible", [pool := np.zeros_like(compressible())])
        kv.fetch(prompt(2, BLOCKS))
        kv.load(prompt(2, BLOCKS), range(BLOCKS)).wait()
    return np.array_equal(pool, compressible())
