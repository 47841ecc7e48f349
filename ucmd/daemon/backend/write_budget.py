"""How much one drive may be written in a day, which is counted across restarts."""

import struct
import time

# A key and a value of a drive's index. An empty value deletes the key.
Row = tuple[bytes, bytes]

_KEY = b"w"  # Sorts after every other row.
_VALUE = struct.Struct("<QQ")  # The day, and the bytes written on it.
_DAY_SECONDS = 24 * 3600
_UNLIMITED = 1 << 63


class WriteBudget:
    """It reads the date once. So setting the clock on, or back, never starts a new day."""

    def __init__(self, bytes_per_day: int | None) -> None:
        self.bytes_per_day = bytes_per_day
        self._booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        self._day = 0
        self._spent = 0
        self._seen = 0

    def left(self) -> int:
        limit = _UNLIMITED if self.bytes_per_day is None else self.bytes_per_day
        return max(limit - self._spent, 0)

    def restore(self, row: Row) -> None:
        if row[0] == _KEY and len(row[1]) == _VALUE.size:
            self._day, self._spent = max((self._day, self._spent), _VALUE.unpack(row[1]))

    def spend(self, written_since_start: int) -> list[Row]:
        """Returns the row to save, if it has changed."""
        more, self._seen = written_since_start - self._seen, written_since_start
        self._spent = min(self._spent + more, _UNLIMITED)
        return [(_KEY, _VALUE.pack(self._day, self._spent))] if more else []

    def start_new_day(self) -> bool:
        """Returns whether midnight, in UTC, has passed."""
        today = int((self._booted_at + time.clock_gettime(time.CLOCK_BOOTTIME)) // _DAY_SECONDS)
        passed, self._day = today > self._day, today
        self._spent = 0 if passed else self._spent
        return passed
