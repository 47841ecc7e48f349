"""Fresh prompts and a daemon's counters, for benchmarks that fill an arena."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucmd.ipc.client.keys import KEY_BYTES, BlockHashes
from ucmd.ipc.wire import control


def fresh_keys(count: int) -> Sequence[bytes]:
    """Random, as real keys are, and far quicker to make by the million."""
    return BlockHashes(os.urandom(count * KEY_BYTES))


def dram_stats(socket: Path) -> Any:
    return control.ask(socket, "stats")["dram"]
