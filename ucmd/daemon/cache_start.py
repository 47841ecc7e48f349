"""Brings the cache up: on the arena that a dead daemon left, or else on a new one.

A start that is refused leaves the old arena as it was.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from ucmd import _native
from ucmd.backends.memory.arena import Arena, create_arena, reopen_arena
from ucmd.backends.memory.arena_plan import ArenaPlan, NoRoom, StartError, check_room, plan_arena
from ucmd.backends.memory.segments import NamedSegments
from ucmd.backends.memory.table_header import NotAdoptable
from ucmd.daemon.cache_settings import cache_settings, set_quotas
from ucmd.daemon.client_locks import EarlierClients
from ucmd.daemon.config import Config
from ucmd.daemon.resizer import planned_size

log = logging.getLogger("ucmd")

# A batch is copied in milliseconds, so a grant this old belongs to a client that has been stopped.
_GRANT_SECONDS = 5.0
_UNMAP_SECONDS = 5.0


class Started(NamedTuple):
    arena: Arena
    rings: _native.RingServer
    earlier: EarlierClients
    adopted: bool


def start(config: Config, segments: NamedSegments) -> Started:
    table, unfit = segments.left_table(), None
    if table is not None:
        try:
            return _adopt(config, segments, table)
        except NotAdoptable as reason:
            unfit = str(reason)
    return _start_afresh(config, segments, unfit)


def _adopt(config: Config, segments: NamedSegments, table: int) -> Started:
    if config.backing not in (None, "shm"):
        raise NotAdoptable(f"it is not a {config.backing}")
    wanted = config.dram, config.page_size, config.lock, config.numa
    with reopen_arena(segments, table, *wanted) as arena:
        planned_size(arena, config.dram)
        rings = _start_rings(config, arena.table_descriptor, arena.plan)
        earlier = EarlierClients(segments.left_locks())
        try:
            rings.adopt(earlier.owners())
        except RuntimeError as error:
            raise NotAdoptable(str(error)) from None
    rings.announce_arena(arena.plan.pages, arena.epoch)
    segments.unlink_other_arenas(arena.id)
    log.info("adopted the last daemon's arena, with %d blocks", rings.stats()["tiers"][0]["blocks"])
    return Started(arena, rings, earlier, adopted=True)


def _start_afresh(config: Config, segments: NamedSegments, unfit: str | None) -> Started:
    """`unfit` says why the arena that was left, if any, was not adopted."""
    freed = segments.left_bytes() if unfit else 0
    plan = plan_arena(config.dram, config.page_size, config.backing, config.lock, freed)

    def make_room() -> None:
        if unfit and not _has_room(plan):
            _discard_early(config, segments, plan)

    arena = create_arena(plan, segments, config.numa, make_room)
    rings = _start_rings(config, arena.table_descriptor, plan)
    if unfit:
        log.warning("discarding the last daemon's arena: %s", unfit)
    if plan.backing == "shm":
        segments.commit(arena.id, arena.table_descriptor)
    else:
        segments.remove()
        log.info("a %s arena ends with its daemon, so restarts will be cold", plan.backing)
    return Started(arena, rings, EarlierClients([]), adopted=False)


def _discard_early(config: Config, segments: NamedSegments, plan: ArenaPlan) -> None:
    """There is no room for both arenas, so what could still refuse the start is tried first."""
    with open(_native.create_memfd("ucmd-trial-table")) as table:
        _start_rings(config, table.fileno(), plan)
    earlier = EarlierClients(segments.left_locks())

    def all_have_let_go() -> bool:
        earlier.prune()
        return not earlier.owners()

    if not _comes_true(all_have_let_go):
        raise StartError(
            "there is no room for a new arena while an engine still has the old one mapped; "
            "continue or end the engine that is stopped, or start with the old settings"
        )
    segments.discard()
    if not _comes_true(
        lambda: _has_room(plan)
    ):  # Its memory is free once clients have unmapped it.
        log.warning("the last daemon's arena was discarded, but some process still has it mapped")
        check_room(plan)


def _has_room(plan: ArenaPlan) -> bool:
    try:
        check_room(plan)
    except NoRoom:
        return False
    return True


def _comes_true(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _UNMAP_SECONDS
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def add_pool_tier(config: Config, rings: _native.RingServer, place: int, size: int) -> None:
    # A pool does not outlive its daemon, so its table needs no name.
    with open(_native.create_memfd("ucmd-pool-table")) as table:
        rings.add_pool(place, _memory_tier(config, table.fileno(), size))


def _memory_tier(config: Config, table: int, size: int) -> _native.TierOptions:
    pages = size // config.page_size
    return _native.TierOptions(table, pages, config.page_size, config.policy, config.history)


def _start_rings(config: Config, table: int, plan: ArenaPlan) -> _native.RingServer:
    drive_bytes = [spec.size for spec in config.ssd]
    stores = range(_native.FIRST_STORE, _native.FIRST_STORE + len(config.store))
    try:
        with cache_settings(config, plan.size, drive_bytes, stores) as settings:
            dram = _memory_tier(config, table, plan.size)
            rings = _native.RingServer(dram, _GRANT_SECONDS, settings)
    except (OSError, MemoryError) as error:
        raise StartError(
            f"cannot make the index: {error}; raise `ulimit -v`, or lower --ssd or --history"
        ) from None
    set_quotas(rings, config)
    return rings
