"""The daemon's life, from claiming its socket to freeing its arena."""

import contextlib
import logging
import resource
import signal
from typing import NoReturn

from ucmd import _native
from ucmd.backends.arena import create_arena
from ucmd.backends.arena_plan import plan_arena
from ucmd.backends.segments import NamedSegments
from ucmd.daemon.attachments import Attachments
from ucmd.daemon.config import Config
from ucmd.daemon.control_server import ControlServer
from ucmd.daemon.listener import claim_path, listen
from ucmd.daemon.report import Reporter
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
        arena = stack.enter_context(create_arena(plan, segments))
        dram = _native.TierOptions(
            arena.table_descriptor, plan.pages, plan.page_bytes, config.policy
        )
        rings = _native.RingServer(dram, config.hold_seconds, _GRANT_SECONDS)
        attachments = Attachments(rings, arena)
        reporter = Reporter(config, arena, rings, attachments)
        listener = stack.enter_context(listen(config.socket, int(config.socket_mode, 8)))
        log.info(
            "serving %s of %s DRAM (%s) on %s",
            format_size(plan.size),
            "locked" if arena.locked else "unlocked",
            plan.backing,
            printable(str(config.socket)),
        )
        ControlServer(listener, config.socket_mode != "600", attachments, reporter).serve_forever()


def _stop(number: int, frame: object) -> NoReturn:
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # A second signal must not cut the clean-up short.
    raise SystemExit(0)
