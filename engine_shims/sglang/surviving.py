"""Keeps a fault of ours from ending SGLang's scheduler."""

from types import TracebackType

from ucmd.ipc.faults import log


class Surviving:
    """Swallows any exception of its block, and logs the first."""

    def __init__(self) -> None:
        self._has_failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if isinstance(error, Exception) and not self._has_failed:
            self._has_failed = True
            log.error("a ucmd transfer failed, and SGLang goes on without it", exc_info=error)
        return isinstance(error, Exception)
