"""The HBM tier: a pool on each chosen GPU, which clients map through a CUDA IPC descriptor."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ucmd import _native
from ucmd.daemon.child import Child, Supervisor
from ucmd.ipc.text import format_size, printable
from ucmd.ipc.wire import control

log = logging.getLogger("ucmd")


@dataclass
class _Pool:
    place: int
    gpu: str
    size: int
    pid: int | None = None
    state: str = "starting"  # Then "serving", and "failed" from either.
    error: str | None = None
    facts: control.Message = field(default_factory=dict)
    descriptors: list[int] = field(default_factory=list)


class HbmPools:
    """Pools start in the background. One that fails is left out, and DRAM serves in its place."""

    def __init__(
        self,
        sizes: Mapping[str, int],
        add_tier: Callable[[int, int], None],
        rings: _native.RingServer,
        on_change: Callable[[], None],
    ) -> None:
        """`add_tier(place, size)` gives a pool its index."""
        self._add_tier = add_tier
        self._rings = rings
        self._on_change = on_change
        self._mutex = threading.Lock()
        self._pools = [_Pool(place, *each) for place, each in enumerate(sizes.items(), start=1)]
        self._supervisors = [
            Supervisor(
                "ucmd.worker.pool",
                functools.partial(self._serve, pool),
                functools.partial(self._fail, pool),
                env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **os.environ},  # As nvidia-smi counts.
                restart=False,  # Its clients may still map the old memory.
            )
            for pool in self._pools
        ]
        for supervisor in self._supervisors:
            supervisor.start()

    @contextlib.contextmanager
    def offer(self) -> Iterator[tuple[list[control.Message], list[int]]]:
        """The serving pools and their descriptors, which stay open meanwhile."""
        with self._mutex:
            serving = [pool for pool in self._pools if pool.state == "serving"]
            yield (
                [{"place": pool.place, "gpu": pool.gpu, **pool.facts} for pool in serving],
                [pool.descriptors[0] for pool in serving],
            )

    def describe(self, tiers: Mapping[int, Mapping[str, int]]) -> list[dict[str, Any]]:
        return [
            {
                "gpu": pool.gpu,
                "pid": pool.pid,
                "state": pool.state,
                "error": pool.error,
                **tiers.get(pool.place, dict.fromkeys(tiers[0], 0)),
            }
            for pool in self._pools
        ]

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()

    def _serve(self, pool: _Pool, child: Child) -> None:
        pool.pid = child.pid
        with contextlib.suppress(ConnectionError):
            control.send(child.connection, {"gpu": pool.gpu, "size": pool.size})
            pool.facts = control.receive(child.connection, descriptors=pool.descriptors)
            if "error" in pool.facts:
                raise OSError(pool.facts["error"])
            if self._is_second_on_its_gpu(pool):
                raise OSError("that GPU has a pool already")
            self._add_tier(pool.place, pool.facts["pool_bytes"])
            pool.state = "serving"
            log.info("serving %s on GPU %s", format_size(pool.facts["pool_bytes"]), pool.gpu)
            self._on_change()
            child.connection.recv(1)

    def _fail(self, pool: _Pool, reason: str) -> None:
        self._rings.disable_pool(pool.place)
        with self._mutex:
            pool.state, pool.error = "failed", reason
            control.close_all(pool.descriptors)
        log.warning("no pool on GPU %s: %s; DRAM serves instead", pool.gpu, printable(reason))
        self._on_change()

    def _is_second_on_its_gpu(self, pool: _Pool) -> bool:
        serving = (other for other in self._pools if other.state == "serving")
        return any(other.facts["uuid"] == pool.facts["uuid"] for other in serving)
