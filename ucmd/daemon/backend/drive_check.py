"""Finds what would refuse a start in any drive, before the arena or another drive is touched."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence

from ucmd.backends.memory.arena_plan import StartError
from ucmd.backends.ssd.directory import DriveRefused, DriveSpec, check_shrinkage, lock_directory

_ANSWER_SECONDS = 3.0


def check_changed_drives(old: Sequence[DriveSpec], new: Sequence[DriveSpec]) -> None:
    """For a reload. A new path that does not open is a slip, which must not cost the old one."""
    sizes = {spec.location: spec.size for spec in old}
    for spec in new:
        try:
            check_shrinkage(spec, sizes.get(spec.location, 0))
        except DriveRefused as error:
            raise StartError(f"cannot use {spec.location}: {error}") from None
    check_drives([spec for spec in new if spec.location not in sizes], must_open=True)


def check_drives(specs: Sequence[DriveSpec], must_open: bool = False) -> None:
    """By default one that is broken or hung refuses nothing. It is checked again as it opens."""
    refusals: list[str] = []
    finished = threading.Event()

    def claim(spec: DriveSpec, answered: threading.Event) -> None:
        with contextlib.ExitStack() as claims:
            try:
                claims.callback(os.close, lock_directory(spec))
            except DriveRefused as error:
                refusals.append(f"cannot use {spec.location}: {error}")
            except OSError as error:
                if must_open:
                    refusals.append(f"cannot use {spec.location}: {error.strerror}")
            answered.set()
            finished.wait()  # All are held at once, so two paths to one directory collide.

    answers = [threading.Event() for _ in specs]
    for spec, answered in zip(specs, answers, strict=True):
        threading.Thread(target=claim, args=(spec, answered), daemon=True).start()
    deadline = time.monotonic() + _ANSWER_SECONDS
    for spec, answered in zip(specs, answers, strict=True):
        if not answered.wait(deadline - time.monotonic()) and must_open:
            refusals.append(f"cannot use {spec.location}: it does not answer")
    finished.set()
    if refusals:
        raise StartError(refusals[0])
