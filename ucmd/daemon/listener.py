"""Ownership of the socket's path."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from ucmd.backends.locks import lock_soon
from ucmd.backends.memory.arena_plan import StartError
from ucmd.ipc.wire.control import is_squatted, own_sockets

BACKLOG = 512


@contextlib.contextmanager
def claim_path(path: Path) -> Iterator[None]:
    """Makes this the only daemon on the path.

    The directory and the lock file are never removed: a container's mount of it would go stale.
    """
    try:
        _make_directory(path.parent, 0o700 if path in own_sockets() else 0o755)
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
def bind(path: Path, mode: int, group: int | None) -> Iterator[socket.socket]:
    """Nobody can connect until the caller listens."""
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as undo:
        try:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            undo.callback(path.unlink, missing_ok=True)
            path.chmod(mode)
        except OSError as error:
            raise StartError(f"cannot listen on {path}: {error.strerror}") from None
        try:
            if group is not None:
                os.chown(path, -1, group)
        except OSError as error:
            raise StartError(
                f"cannot give {path} to the group {group}: {error.strerror}; "
                "add the daemon's user to that group"
            ) from None
        yield listener


def _make_directory(directory: Path, mode: int) -> None:
    """Whatever the umask is, since it is the socket's own mode that says who gets in."""
    for each in reversed([directory, *directory.parents]):
        if not each.exists():
            each.mkdir(mode, exist_ok=True)
            each.chmod(mode)
