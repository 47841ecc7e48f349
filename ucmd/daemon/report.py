"""The document that `ucmctl stats --json` prints."""

import os
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ucmd import _native
from ucmd.backends.memory import host_memory
from ucmd.backends.memory.arena import Arena
from ucmd.backends.memory.arena_plan import HUGE_PAGE_BYTES
from ucmd.daemon.attachments import Attachments
from ucmd.daemon.backend.backends import Backends
from ucmd.daemon.cache_settings import quota_name
from ucmd.daemon.config import Config
from ucmd.daemon.latency import describe_latency
from ucmd.daemon.pools import HbmPools
from ucmd.ipc.wire.description import parse_description

_GPUS = Path("/proc/driver/nvidia/gpus")
_MOST_NAMESPACES = 64
_MOST_DESCRIPTION_BYTES = 768 << 10


class Reporter:
    def __init__(
        self,
        config: Config,
        reloaded: Callable[[], Config],
        arena: Arena,
        rings: _native.RingServer,
        attachments: Attachments,
        pools: HbmPools,
        backends: Backends,
    ) -> None:
        self._config = config
        self._reloaded = reloaded
        self._arena = arena
        self._rings = rings
        self._attachments = attachments
        self._pools = pools
        self._backends = backends
        self._started = time.monotonic()
        self._version = version("ucmd")

    def identity(self) -> dict[str, Any]:
        return {
            "version": self._version,
            "pid": os.getpid(),
            "socket": str(self._config.socket),
            "socket_mode": self._config.socket_mode,
            "uptime_seconds": round(time.monotonic() - self._started, 3),
        }

    def stats(self) -> dict[str, Any]:
        native = self._rings.stats()
        listed, unlisted = self._rings.namespaces(_MOST_NAMESPACES, _MOST_DESCRIPTION_BYTES)
        plan, config = self._arena.plan, self._reloaded()
        used = {quota_name(name): size for name, size in native["quota_bytes"].items()}
        return {
            "daemon": {**self.identity(), "longest_pause_seconds": native["longest_pause_seconds"]},
            "dram": {
                **native["tiers"][0],
                "allocated_bytes": plan.size,
                "page_bytes": plan.page_bytes,
                "backing": plan.backing,
                "locked": self._arena.locked,
                "numa": self._arena.numa and str(self._arena.numa),
                "policy": self._config.policy,
                "holds": native["holds"],
            },
            "hbm": self._pools.describe(native["tiers"]),
            "ssd": self._backends.describe_drives(),
            "stores": self._backends.describe_stores(),
            "traffic": native["traffic"],
            "latency": {name: describe_latency(*t) for name, t in native["latencies"].items()},
            "quotas": config.quota,
            "quota_bytes": {name: used.get(name, 0) for name in config.quota},
            "pins": dict(zip(("count", "bytes", "limit_bytes"), native["pins"], strict=True)),
            "max_age_seconds": config.max_age,
            "host": {
                "shm_free_bytes": host_memory.shm_free_bytes(),
                "free_huge_page_bytes": host_memory.free_huge_pages() * HUGE_PAGE_BYTES,
                "gpus": len(list(_GPUS.glob("*"))),
            },
            "clients": [
                {
                    "id": client.id,
                    "name": client.name,
                    **client.identity,
                    **client.peer._asdict(),
                    "attached_seconds": round(time.monotonic() - client.since, 3),
                    **native["clients"][client.id],
                }
                for client in self._attachments.snapshot()
                if client.id in native["clients"]
            ],
            "namespaces": list(map(self._readable, listed)),
            "unlisted_namespaces": unlisted,
        }

    def namespaces(self, brief: bool) -> list[dict[str, Any]]:
        """All of them. A `brief` list lacks their descriptions and labels, which are long."""
        blank: dict[str, Any] = {"description": "", "labels": {}} if brief else {}
        return [self._readable(space) | blank for space in self._rings.namespaces()[0]]

    def _readable(self, space: dict[str, Any]) -> dict[str, Any]:
        description = parse_description(space["description"])
        return {
            **space,
            "digest": space["digest"].hex(),
            "family": space["family"].hex(),
            "name": description.names[0] if description.names else description.model,
            "model": description.model,
            "names": description.names,
            "labels": description.labels,
            "quota": space["quota"] and quota_name(space["quota"]),
            "description": description.identity,
        }
