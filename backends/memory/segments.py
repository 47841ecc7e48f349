"""The shared-memory files behind an arena, and who owns their names."""

import contextlib
import os
from hashlib import sha256
from pathlib import Path

import posix_ipc

from ucmd.backends.locks import lock_soon
from ucmd.backends.memory.arena_plan import StartError
from ucmd.backends.memory.host_memory import SHM_DIRECTORY


class NamedSegments:
    """The POSIX shared memory named after one socket: an arena, its table and its clients' locks.

    The table is locked for life, and stands for all the names. The socket's own lock would not do,
    since two containers can have the same socket path and share /dev/shm.

    A new arena and its table are drafts until they are known to work, and only then take the place
    of what the last daemon left.
    """

    def __init__(self, socket: Path) -> None:
        self._stem = "ucmd-" + sha256(os.fsencode(socket.resolve())).hexdigest()[:16]
        self._table_path = Path(SHM_DIRECTORY, f"{self._stem}-table")
        self.lock_prefix = Path(SHM_DIRECTORY, f"{self._stem}-lock-")
        self._table: int | None = None

    def left_table(self) -> int | None:
        """The table that a dead daemon left, if any."""
        return self._lock_table() if self._table_path.exists() else None

    def left_arena(self, arena_id: bytes) -> int | None:
        """The descriptor, which is the caller's, of the arena with this id."""
        for path in self._own_files(f"arena-{arena_id.hex()}"):
            return int(posix_ipc.SharedMemory(f"/{path.name}").fd)
        return None

    def left_locks(self) -> list[Path]:
        return self._own_files("lock-*")

    def left_bytes(self) -> int:
        """The memory that discarding the last daemon's arena would free."""
        files = self._own_files("arena-*") + self._own_files("table")
        return sum(512 * path.lstat().st_blocks for path in files)

    def reclaim(self) -> None:
        """Frees what a dead daemon left."""
        self.left_table()
        self.remove()

    def draft(self, arena_id: bytes, arena_bytes: int) -> tuple[int, int]:
        """Returns the descriptors of a new arena, which is the caller's, and of its table."""
        self._lock_table()
        arena = self._create_draft(arena_id, "arena")
        os.ftruncate(arena, arena_bytes)
        return arena, self.draft_table(arena_id)

    def draft_table(self, arena_id: bytes) -> int:
        table = self._create_draft(arena_id, "table")
        lock_soon(table)
        return table

    def commit_table(self, arena_id: bytes, table: int) -> None:
        self._draft_path(arena_id, "table").rename(self._table_path)
        old, self._table = self._lock_table(), table
        os.close(old)
        self._unlink("draft-*")

    def commit(self, arena_id: bytes, table: int) -> None:
        """Puts the drafts in the place of the last daemon's arena."""
        self._draft_path(arena_id, "arena").rename(self._arena_path(arena_id))
        self.commit_table(arena_id, table)
        self._unlink("lock-*")
        self.unlink_other_arenas(arena_id)

    def unlink_other_arenas(self, arena_id: bytes) -> None:
        for path in set(self._own_files("arena-*")) - {self._arena_path(arena_id)}:
            path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Frees the last daemon's arena ahead of a commit, when there is no room for both."""
        os.ftruncate(self._lock_table(), 0)
        self._unlink("arena-*", "lock-*")

    def leave(self) -> None:
        """Keeps the arena, if there is one, for the next daemon."""
        if self._table is not None and os.fstat(self._table).st_size:
            self._unlink("draft-*")
        else:
            self.remove()

    def remove(self) -> None:
        if self._table is not None:
            self._unlink("draft-*", "arena-*", "lock-*", "table")
            os.close(self._table)
            self._table = None

    def _arena_path(self, arena_id: bytes) -> Path:
        return Path(SHM_DIRECTORY, f"{self._stem}-arena-{arena_id.hex()}")

    def _create_draft(self, arena_id: bytes, part: str) -> int:
        return os.open(self._draft_path(arena_id, part), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def _draft_path(self, arena_id: bytes, part: str) -> Path:
        return Path(SHM_DIRECTORY, f"{self._stem}-draft-{arena_id.hex()}-{part}")

    def _own_files(self, pattern: str) -> list[Path]:
        own = []
        for path in Path(SHM_DIRECTORY).glob(f"{self._stem}-{pattern}"):
            with contextlib.suppress(FileNotFoundError):
                own += [path] if path.lstat().st_uid == os.geteuid() else []
        return own

    def _unlink(self, *patterns: str) -> None:
        # Never truncated: an old client may still have the arena mapped.
        for pattern in patterns:
            for path in self._own_files(pattern):
                path.unlink(missing_ok=True)

    def _lock_table(self) -> int:
        path = self._table_path
        foreign = StartError(f"{path} belongs to another user; remove it, or pass another --socket")
        while self._table is None:
            try:
                table: int = posix_ipc.SharedMemory(f"/{path.name}", posix_ipc.O_CREAT, 0o600).fd
            except posix_ipc.PermissionsError:
                raise foreign from None
            with contextlib.ExitStack() as undo:
                undo.callback(os.close, table)
                if not lock_soon(table):
                    raise StartError(
                        f"another ucmd daemon is using the arena {path}; pass another --socket"
                    )
                if os.fstat(table).st_uid != os.geteuid():
                    raise foreign
                if os.fstat(
                    table
                ).st_nlink:  # Or else its owner removed or replaced it as we opened it.
                    self._table = table
                    undo.pop_all()
                    self._unlink("draft-*")  # Of a daemon that was killed as it started.
        return self._table
