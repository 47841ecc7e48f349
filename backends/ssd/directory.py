"""Owns one directory, and refuses one that it does not understand."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from ucmd.backends.locks import lock_soon
from ucmd.ipc.text import format_size

# Each version only adds to the one before it, so a directory is upgraded by renaming its format.
_FORMATS = ("ucmd-ssd 1", "ucmd-ssd 2")
_MOST_SHRINKAGE = 4  # A dropped digit or a wrong unit divides a size by 10 or more.


class DriveSpec(NamedTuple):
    location: str
    size: int
    may_shrink: bool = False  # To a small part of its size, which is more often a slip.


class DriveRefused(OSError):
    """The settings would harm what is on the drive, so the daemon does not start."""


def lock_directory(spec: DriveSpec) -> int:
    """Returns the locked descriptor, if opening the drive would do no harm. It changes nothing."""
    with contextlib.ExitStack() as undo:
        lock = os.open(spec.location, os.O_RDONLY | os.O_DIRECTORY)
        undo.callback(os.close, lock)
        if not lock_soon(lock):
            raise DriveRefused("another ucmd daemon is using it, or it is given twice")
        slab = Path(spec.location, "ucmd.slab")
        check_shrinkage(spec, slab.stat().st_size if slab.exists() else 0)
        undo.pop_all()
    return lock


def check_shrinkage(spec: DriveSpec, before: int) -> None:
    if before > _MOST_SHRINKAGE * spec.size and not spec.may_shrink:
        raise DriveRefused(
            f"it has {format_size(before)}, and at {format_size(spec.size)} it would lose "
            "most of its blocks; correct the size, or pass --ssd-shrink"
        )


def check_format(directory: Path) -> None:
    path, found = directory / "ucmd.format", ""
    with contextlib.suppress(FileNotFoundError), path.open(errors="replace") as file:
        found = file.read(80).strip()
    has_data = any((directory / name).exists() for name in ("ucmd.slab", "ucmd.index"))
    if found not in _FORMATS and (found or has_data):
        raise OSError(
            f"its {path.name} says {found!r}, and this release reads up to {_FORMATS[-1]!r}; "
            "use the release that wrote it, or delete its ucmd.* files"
        )
    if found != _FORMATS[-1]:
        # Not truncated, so that a crash leaves one version or the other.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            print(_FORMATS[-1], file=file, flush=True)
            os.fsync(file)
