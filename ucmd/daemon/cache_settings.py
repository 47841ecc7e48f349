"""The daemon's settings as the native cache takes them, at a start and at a reload."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence

from ucmd import _native
from ucmd.backends.memory import host_memory
from ucmd.daemon.config import Config

_DRIVE_ENTRY_BYTES = 256  # Of the daemon's memory, while its tables grow.
_LEAST_DRIVE_ENTRIES, _MOST_DRIVE_ENTRIES = 1 << 16, 1 << 29


@contextlib.contextmanager
def cache_settings(
    config: Config, dram_bytes: int, drive_bytes: Sequence[int], stores: Iterable[int]
) -> Iterator[_native.CacheSettings]:
    """`drive_bytes` is by number, with 0 for one not in use. `stores` has the stores' numbers."""
    volumes = [size // _native.DRIVE_PAGE_BYTES for size in drive_bytes]
    # The history is in memory, so its default follows the arena and not the drives.
    default_history = _native.default_history_bytes(dram_bytes)
    entries = _most_drive_entries(dram_bytes)
    with open(_native.create_memfd("ucmd-drive-table")) as table:
        drives = _native.TierOptions(
            table.fileno(),
            min(sum(volumes), 2 * entries),  # An entry in several pieces takes several records.
            _native.DRIVE_PAGE_BYTES,
            config.policy,
            default_history if config.history is None else config.history,
            volumes=volumes,
        )
        store_bits = sum(1 << number - _native.FIRST_STORE for number in stores)
        yield _native.CacheSettings(
            config.hold_seconds,
            # A store that DRAM declined would never reach the tiers below it.
            config.decline_stores and not (config.ssd or config.store),
            _native.TieringOptions(
                drives if volumes else None, entries, store_bits, config.store_wait
            ),
            config.pin_share,
            config.max_age or 0,
        )


def set_quotas(rings: _native.RingServer, config: Config) -> None:
    """The cache compares names as a namespace's JSON has them."""
    rings.set_quotas([(json.dumps(name)[1:-1], share) for name, share in config.quota.items()])


def quota_name(native_name: str) -> str:
    return str(json.loads(f'"{native_name}"'))


def _most_drive_entries(arena_bytes: int) -> int:
    """The drives' index may take half of the memory that the arena leaves. Then they evict."""
    spare = host_memory.limit_bytes() - arena_bytes
    return min(max(spare // 2 // _DRIVE_ENTRY_BYTES, _LEAST_DRIVE_ENTRIES), _MOST_DRIVE_ENTRIES)
