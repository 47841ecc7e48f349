"""Owns one directory, and refuses one that it does not understand."""

import contextlib
import os
from pathlib import Path

from ucmd.backends.locks import lock_soon
from ucmd.backends.ssd.index import Index
from ucmd.backends.ssd.slab import Slab
from ucmd.backends.store import StoreInUse, StoreSpec

FORMAT = 1
_FORMAT_LINE = f"ucmd-ssd {FORMAT}"


class SsdStore:
    def __init__(self, spec: StoreSpec) -> None:
        directory = Path(spec.location)
        slab_path, index_path = directory / "ucmd.slab", directory / "ucmd.index"
        with contextlib.ExitStack() as undo:
            # This outlasts a killed daemon's last read and write, since its threads make them.
            lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            undo.callback(os.close, lock)
            if not lock_soon(lock):
                raise StoreInUse("another ucmd daemon is using it, or it is given twice")
            _check_format(directory / "ucmd.format", slab_path.exists() or index_path.exists())
            slab = undo.enter_context(contextlib.closing(Slab(slab_path, spec.size)))
            index = undo.enter_context(contextlib.closing(Index(index_path, spec.size)))
            self.close = undo.pop_all().close
        self.read, self.write, self.sync = slab.read, slab.write, slab.sync
        self.rows, self.save = index.rows, index.save


def _check_format(path: Path, has_data: bool) -> None:
    found = ""
    with contextlib.suppress(FileNotFoundError), path.open(errors="replace") as file:
        found = file.read(80).strip()
    if found != _FORMAT_LINE and (found or has_data):
        raise OSError(
            f"its {path.name} says {found!r}, and this release reads {_FORMAT_LINE!r}; "
            "use the release that wrote it, or delete its ucmd.* files"
        )
    if not found:
        with path.open("w") as file:
            print(_FORMAT_LINE, file=file, flush=True)
            os.fsync(file)
