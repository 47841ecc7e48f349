"""The form of the daemon's log lines."""

import json
import logging
import os
import syslog
from datetime import UTC, datetime
from typing import Literal

Format = Literal["auto", "text", "json", "journal"]
Level = Literal["debug", "info", "warning", "error"]

_PRIORITIES = {"debug": syslog.LOG_DEBUG, "info": syslog.LOG_INFO, "warning": syslog.LOG_WARNING}


def set_up_logging(style: Format, level: Level) -> None:
    if style == "auto":
        style = "journal" if _writes_to_journal() else "text"
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style))
    logging.basicConfig(handlers=[handler], level=max(logging.INFO, _number(level)), force=True)
    logging.getLogger("ucmd").setLevel(_number(level))


def _number(level: Level) -> int:
    return logging.getLevelNamesMapping()[level.upper()]


def _writes_to_journal() -> bool:
    """systemd names the stream, since a service may have redirected it."""
    status = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


class _Formatter(logging.Formatter):
    def __init__(self, style: Format) -> None:
        super().__init__()
        self._kind = style

    def format(self, record: logging.LogRecord) -> str:
        message, level = super().format(record), record.levelname.lower()
        if self._kind == "journal":  # It adds the time and the name itself.
            return f"<{_PRIORITIES.get(level, syslog.LOG_ERR)}>{message}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if self._kind == "json":
            return json.dumps({"time": time, "level": level, "message": message})
        return f"{time} {record.levelname} ucmd: {message}"
