"""Ownership of the socket's path."""

import contextlib
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from ucmd.backends.arena_plan import StartError
from ucmd.backends.locks import lock_soon
from ucmd.ipc.control import is_squatted, own_sockets

_BACKLOG = 512


@contextlib.contextmanager
def claim_path(path: Path) -> Iterator[None]:
    """Makes this the only daemon on the path.

    The directory and the lock file are never removed: a container's mount of it would go stale.
    """
    try:
        path.parent.mkdir(0o700 if path in own_sockets() else 0o755, parents=True, exist_ok=True)
        if is_squatted(path):
            raise StartError(f"{path.parent} belongs to another user; pass another --socket")
        if os.path.lexists(path) and not path.is_socket():
            raise StartError(f"{path} exists and is not a socket; pass another --socket")
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise StartError(f"cannot use the socket {path}: {error.strerror}") from None
    try:
        if not lock_soon(lock):
            raise StartError(f"another ucmd daemon is already running on {path}")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(str(path)) == 0:
                raise StartError(f"another program is already listening on {path}")
        yield
    finally:
        os.close(lock)


@contextlib.contextmanager
def listen(path: Path, mode: int, group: str | None) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            if group:
                shutil.chown(path, group=group)
            path.chmod(mode)  # Nobody can connect before `listen`.
            listener.listen(_BACKLOG)
        except OSError as error:
            raise StartError(f"cannot listen on {path}: {error.strerror}") from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)
