"""The shared-memory files behind an arena, and who owns their names."""

import contextlib
import fcntl
import os
from hashlib import sha256
from pathlib import Path

import posix_ipc

from ucmd.backends.arena_plan import StartError
from ucmd.backends.host_memory import SHM_DIRECTORY


def sealed_memfd(name: str, size: int, flags: int = 0) -> int:
    """Anonymous memory that no client can shrink, which would be a SIGBUS for the others."""
    descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING | flags)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class NamedSegments:
    """The POSIX shared memory named after one socket: an arena and its entry table.

    The table is locked for life, and stands for both names. The socket's own lock would not do,
    since two containers can have the same socket path and share /dev/shm.
    """

    def __init__(self, socket: Path) -> None:
        stem = "/ucmd-" + sha256(os.fsencode(socket.resolve())).hexdigest()[:16]
        self._arena_name, self._table_name = f"{stem}-arena", f"{stem}-table"
        self._table: int | None = None

    def reclaim(self) -> None:
        """Frees what a dead daemon left, so that it does not count against the new arena."""
        if os.path.exists(SHM_DIRECTORY + self._table_name):
            self._lock_table()
            self.remove()

    def create(self, arena_bytes: int) -> tuple[int, int]:
        """Returns the descriptors of the arena, which is the caller's, and of the table."""
        table = self._lock_table()
        os.ftruncate(table, 0)
        # Unlinked rather than truncated: an old client may still have it mapped.
        _unlink(self._arena_name)
        arena = posix_ipc.SharedMemory(self._arena_name, posix_ipc.O_CREX, 0o600, arena_bytes)
        return arena.fd, table

    def remove(self) -> None:
        if self._table is not None:
            _unlink(self._arena_name)
            _unlink(self._table_name)
            os.close(self._table)
            self._table = None

    def _lock_table(self) -> int:
        path = SHM_DIRECTORY + self._table_name
        foreign = StartError(f"{path} belongs to another user; remove it, or pass another --socket")
        while self._table is None:
            try:
                table: int = posix_ipc.SharedMemory(self._table_name, posix_ipc.O_CREAT, 0o600).fd
            except posix_ipc.PermissionsError:
                raise foreign from None
            with contextlib.ExitStack() as undo:
                undo.callback(os.close, table)
                try:
                    fcntl.flock(table, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StartError(
                        f"another ucmd daemon is using the arena {path}; pass another --socket"
                    ) from None
                if os.fstat(table).st_uid != os.geteuid():
                    raise foreign
                if os.fstat(table).st_nlink:  # Or else its owner removed it as we opened it.
                    self._table = table
                    undo.pop_all()
        return self._table


def _unlink(name: str) -> None:
    with contextlib.suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_shared_memory(name)
