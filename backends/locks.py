"""The locks that make a daemon the only one on its socket, its arena and its drives."""

import fcntl
import time

_HANDOVER_SECONDS = 1.0


def lock_soon(descriptor: int) -> bool:
    """Takes an exclusive lock, waiting only as long as a killed daemon may need to let go."""
    deadline = time.monotonic() + _HANDOVER_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        else:
            return True
