"""Runs a GPU benchmark on the double, at a small size. Its figures mean nothing.

Usage: python -m gpu.double.rehearse MODULE [ARGUMENTS]
"""

import importlib
import sys

from gpu.double import torch_cuda

from benchmarks.gpu import first_token, killed_client, paths, registration
from ucmd.ctl.bench import gpu

# A spawned process imports its parent's main module, so all of this holds there too.
torch_cuda.install(0)
torch_cuda.install_factories()
vars(gpu).update(PASSES=1, _MATRIX_SIDE=64, _PRODUCTS=1)
vars(paths).update(_PIECE_KIB=(1, 32), _TOTAL_BYTES=8 << 20, _PASSES=1, _SMALL_LOADS=1)
# The double cannot run a model, so this one is on the CPU.
tiny = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
vars(first_token).update(_DEVICE="cpu", _SHAPE=tiny, _CACHED_TOKENS=64, _NEW_TOKENS=[16], _PASSES=1)
vars(registration).update(_ARENA_BYTES=256 << 20)
vars(killed_client).update(_COPY_BYTES=1 << 20, _WATCH_SECONDS=0.5, _TRIALS=1)

if __name__ == "__main__":
    del sys.argv[0]
    importlib.import_module(sys.argv[0]).main()
