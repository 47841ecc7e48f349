"""The daemon's life, from claiming its socket to freeing its arena."""

import contextlib
import functools
import logging
import os
import resource
import signal
from typing import NoReturn

from ucmd import _native
from ucmd.backends.arena import create_arena
from ucmd.backends.arena_plan import plan_arena
from ucmd.backends.hbm import HbmPools
from ucmd.backends.segments import NamedSegments
from ucmd.daemon.attachments import Attachments
from ucmd.daemon.config import Config
from ucmd.daemon.control_server import ControlServer
from ucmd.daemon.listener import claim_path, listen
from ucmd.daemon.report import Reporter
from ucmd.daemon.trace_feed import TraceFeed
from ucmd.ipc.text import format_size, printable

log = logging.getLogger("ucmd")

# A batch is copied in milliseconds, so a grant this old belongs to a client that has been stopped.
_GRANT_SECONDS = 5.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(config: Config) -> NoReturn:
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    with contextlib.ExitStack() as stack:
        stack.enter_context(claim_path(config.socket))
        segments = NamedSegments(config.socket)
        segments.reclaim()
        plan = plan_arena(config.dram, config.page_size, config.backing, config.lock)
        arena = stack.enter_context(create_arena(plan, segments, config.numa))
        dram = _tier_options(config, arena.table_descriptor, plan.size)
        rings = _native.RingServer(dram, config.hold_seconds, _GRANT_SECONDS)
        attachments = Attachments(rings, arena)
        add_tier = functools.partial(_add_pool_tier, config, rings)
        pools = HbmPools(config.hbm, add_tier, rings, attachments.notify_gpu_users)
        stack.callback(pools.close)
        reporter = Reporter(config, arena, rings, attachments, pools)
        listener = stack.enter_context(listen(config.socket, int(config.socket_mode, 8)))
        log.info(
            "serving %s of %s DRAM (%s) on %s",
            format_size(plan.size),
            "locked" if arena.locked else "unlocked",
            plan.backing,
            printable(str(config.socket)),
        )
        shared = config.socket_mode != "600"
        ControlServer(
            listener, shared, attachments, pools, reporter, TraceFeed(rings)
        ).serve_forever()


def _tier_options(config: Config, table: int, size: int) -> _native.TierOptions:
    pages = size // config.page_size
    return _native.TierOptions(
        table, pages, config.page_size, config.policy, config.history, config.decline_stores
    )


def _add_pool_tier(config: Config, rings: _native.RingServer, place: int, size: int) -> None:
    table = os.memfd_create("ucmd-pool-table")  # A pool does not outlive its daemon.
    try:
        rings.add_pool(place, _tier_options(config, table, size))
    finally:
        os.close(table)


def _stop(number: int, frame: object) -> NoReturn:
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # A second signal must not cut the clean-up short.
    raise SystemExit(0)
