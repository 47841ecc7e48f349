"""Applies the configuration file to the running daemon: all of its changes, or none."""

import logging
import threading
from dataclasses import dataclass, field
from typing import Any

from ucmd import _native
from ucmd.backends.memory.arena import Arena
from ucmd.backends.memory.arena_plan import StartError
from ucmd.daemon.backend.backends import Backends
from ucmd.daemon.backend.drive_check import check_changed_drives
from ucmd.daemon.cache_settings import set_quotas
from ucmd.daemon.config import Config, Source
from ucmd.daemon.logs import set_up_logging
from ucmd.daemon.maintenance import Maintenance
from ucmd.daemon.resizer import Resizer, planned_size
from ucmd.ipc.text import format_size, printable

log = logging.getLogger("ucmd")

_NEED_A_RESTART = (
    *("socket", "socket_group", "socket_mode", "page_size", "backing", "lock", "numa", "hbm"),
    *("policy", "history", "metrics"),
)
_SHOWN_APART = ("dram", "ssd", "ssd_shrink", "store")


@dataclass
class Changes:
    changes: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)  # The cached data that they would remove.
    notes: list[str] = field(default_factory=list)


class Reloader:
    def __init__(
        self,
        source: Source,
        config: Config,
        rings: _native.RingServer,
        arena: Arena,
        resizer: Resizer,
        backends: Backends,
        maintenance: Maintenance,
    ) -> None:
        self.config = config
        self._source = source
        self._rings = rings
        self._arena = arena
        self._resizer = resizer
        self._backends = backends
        self._maintenance = maintenance
        self._lock = threading.Lock()

    def reload(self, dry_run: bool = False) -> Changes:
        """Raises StartError, with nothing changed, if the file cannot be applied."""
        with self._lock:
            try:
                config, size = self._read()
                changes = self._compare(config, size)
                if not dry_run:
                    self._apply(config, size, changes)
            except StartError as error:
                log.error("not reloading: %s", printable(str(error)))
                raise
        if not dry_run:
            lines = [*(changes.changes or ["nothing has changed"]), *changes.notes]
            log.info("reloaded: %s", printable("; ".join(lines)))
        return changes

    def _read(self) -> tuple[Config, int]:
        if self._source.file is None:
            raise StartError("the daemon was started with no --config, so it has no file to read")
        old, new = self.config, self._source.load()
        if fixed := [name for name in _NEED_A_RESTART if getattr(old, name) != getattr(new, name)]:
            raise StartError(
                f"{self._source.file}: changing {' and '.join(fixed)} takes a restart, "
                "with SIGUSR1 or `systemctl restart` to keep DRAM"
            )
        check_changed_drives(old.ssd, new.ssd)
        return new, planned_size(self._arena, self._resizer.size if new.dram is None else new.dram)

    def _compare(self, new: Config, size: int) -> Changes:
        old, found, before = self.config, Changes(), self._resizer.size
        if size != before:
            found.changes.append(f"dram: {format_size(before)} to {format_size(size)}")
            if (excess := self._rings.stats()["tiers"][0]["used_bytes"] - size) > 0:
                found.losses.append(f"{format_size(excess)} of DRAM's blocks")
        old_drives, new_drives = ({d.location: d.size for d in c.ssd} for c in (old, new))
        for name in old_drives | new_drives:
            was, will_be = old_drives.get(name, 0), new_drives.get(name, 0)
            if was != will_be:
                sizes = (format_size(each) if each else "not in use" for each in (was, will_be))
                found.changes.append(f"ssd {name}: {' to '.join(sizes)}")
            if 0 < will_be < was:
                found.losses.append(f"the blocks beyond {format_size(will_be)} in {name}")
        found.changes += (f"store {u.name}: removed" for u in old.store if u not in new.store)
        found.changes += (f"store {u.name}: added" for u in new.store if u not in old.store)
        for name, value in new:
            if name not in _SHOWN_APART and value != getattr(old, name):
                found.changes.append(f"{name}: {_show(getattr(old, name))} to {_show(value)}")
        if new.max_age and new.max_age < (old.max_age or float("inf")):
            found.losses.append(f"every block older than {new.max_age:g} s, in stores too")
        found.notes += (f"the flag --{n} wins over the file" for n in self._source.overridden())
        return found

    def _apply(self, config: Config, size: int, changes: Changes) -> None:
        """What can still fail, for lack of memory, comes first."""
        old, before = self.config, self._resizer.size
        if size > before:
            self._resizer.resize(size)
        try:
            self._backends.follow(config, size)
        except (OSError, MemoryError) as error:
            self._backends.follow(old, before)
            self._resizer.resize(before)
            raise StartError(f"cannot make the drives' index: {error}") from None
        self.config = config
        if config.quota != old.quota:
            set_quotas(self._rings, config)
        self._maintenance.set_max_age(config.max_age)
        set_up_logging(config.log_format, config.log_level)
        if size < before and (left := self._resizer.resize(size)):
            changes.notes.append(
                f"{format_size(left)} goes back to the host once a client that is stopped in "
                "mid-copy continues or ends"
            )


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}:{100 * share:g}%" for name, share in value.items()) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()
