"""The stores below DRAM, taken together."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from ucmd import _native
from ucmd.backends.arena_plan import StartError
from ucmd.backends.store import StoreSpec
from ucmd.daemon.volume import Volume
from ucmd.daemon.write_budget import WriteBudget

_POLL_SECONDS = 0.005


class Mover:
    def __init__(
        self,
        specs: Sequence[StoreSpec],
        bytes_per_day: int | None,
        rings: _native.RingServer,
        arena: memoryview,
    ) -> None:
        self._rings = rings
        self._volumes = [
            Volume(number, spec, WriteBudget(bytes_per_day), rings, arena)
            for number, spec in enumerate(specs)
        ]

    def wait_until_open(self, seconds: float) -> None:
        """A store that takes longer joins when it is ready."""
        deadline = time.monotonic() + seconds
        for volume in self._volumes:
            volume.opened.wait(deadline - time.monotonic())
            if volume.in_use_elsewhere:
                raise StartError(f"cannot use {volume.spec.location}: {volume.error}")

    def flush(self) -> Iterator[int]:
        """Writes what DRAM holds now, yielding how many bytes are queued while it waits.

        Raises OSError if a drive hangs, or if none works.
        """
        if not self._volumes:
            return
        for due, done in (("sweeps_due", "sweeps_done"), ("blocks_queued", "blocks_settled")):
            yield from self._wait_for(due, done)
        self.save(sync=True)
        if all(volume.state != "serving" for volume in self._volumes):
            first = self._volumes[0]
            raise OSError(f"cannot write to {first.spec.location}: {first.error or first.state}")

    def save(self, sync: bool) -> None:
        failures = []
        for volume in self._volumes:
            try:
                volume.save(sync)
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def describe(self) -> dict[str, Any]:
        if not self._volumes:
            return {"capacity_bytes": 0, "used_bytes": 0, "blocks": 0, "drives": []}
        stats = self._rings.lower_stats()
        del stats["backlog"]
        drives = list(map(_describe_drive, self._volumes, stats.pop("volumes")))
        for total in ("capacity_bytes", "read_bytes", "written_bytes", "damaged_entries"):
            stats[total] = sum(drive[total] for drive in drives)
        return {**stats, "drives": drives}

    def _wait_for(self, due: str, done: str) -> Iterator[int]:
        stats = self._rings.lower_stats()
        target = stats["backlog"][due]
        while stats["backlog"][done] < target:
            for volume, native in zip(self._volumes, stats["volumes"], strict=True):
                if native["stalled"]:
                    raise OSError(f"{volume.spec.location} does not answer")
            if not stats["backlog"]["writable"] and not stats["unwritten_bytes"]:
                return
            yield stats["unwritten_bytes"]
            time.sleep(_POLL_SECONDS)
            stats = self._rings.lower_stats()


def _describe_drive(volume: Volume, native: dict[str, Any]) -> dict[str, Any]:
    state, stalled, allowance = volume.state, native.pop("stalled"), native.pop("write_allowance")
    if state == "serving" and (stalled or not allowance):
        state = "stalled" if stalled else "over budget"
    return {
        "directory": volume.spec.location,
        "state": state,
        "error": volume.error if state in ("failed", "read-only") else None,
        "capacity_bytes": 0 if state == "failed" else volume.spec.size,
        **native,
    }
