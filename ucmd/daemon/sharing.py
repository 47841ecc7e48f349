"""The shared stores, taken together. A probe goes to each in turn, for what it still lacks."""

import threading
from collections.abc import Iterator
from typing import Any

from ucmd import _native
from ucmd.daemon.config import Config
from ucmd.daemon.station import Station

_PROBE_THREADS_PER_STORE = 8  # More than a courier has lines, so a hung store leaves some free.


class Sharing:
    def __init__(self, config: Config, rings: _native.RingServer) -> None:
        self._rings = rings
        if config.store:
            rings.share(len(config.store), config.store_wait)
        self._stations = [
            Station(number, url, rings, config.socket, config.store_wait)
            for number, url in enumerate(config.store)
        ]
        for _ in range(_PROBE_THREADS_PER_STORE * len(self._stations)):
            threading.Thread(target=self._probe, name="ucmd-probe", daemon=True).start()

    def flush(self, opening_too: bool = True) -> Iterator[int]:
        """Yields how many blocks are to go. Raises the first store's OSError, after the others."""
        failures = []
        for station in self._stations:
            try:
                yield from station.flush(opening_too)
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def describe(self) -> list[dict[str, Any]]:
        return [station.describe() for station in self._stations]

    def is_courier(self, pid: int) -> bool:
        return any(station.courier_pid == pid for station in self._stations)

    def close(self) -> None:
        for station in self._stations:
            station.close()

    def _probe(self) -> None:
        while True:
            probe = self._rings.next_probe()
            try:
                for station in self._stations:
                    station.fetch(probe)
            finally:
                self._rings.end_probe(probe)
