"""Sizes, times, paths and users' text, as people type and read them."""

import os
import re
from decimal import Decimal
from pathlib import Path

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"(\d{{1,20}}(?:\.\d*)?|\.\d+)\s*(?:([{_PREFIXES}])I?)?B?", re.ASCII)
_TIME = re.compile(r"(\d{1,20}(?:\.\d*)?(?:e-?\d{1,2})?|\.\d+|inf)\s*([a-z]*)", re.ASCII)
_SECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([^}]*)\})", re.ASCII)


def parse_size(text: str) -> int:
    """Reads `8G`, `8GiB`, `8 gb` or `1.5T` as bytes. Every unit is a power of 1,024."""
    match = _SIZE.fullmatch(text.strip().upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 512M, 8G or 1.5T")
    number, prefix = match.groups()
    return int(Decimal(number) * 1024 ** (_PREFIXES.index(prefix) + 1 if prefix else 0))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    unit = f"{_PREFIXES[power - 1]}iB" if power else "B"
    return f"{size / 1024**power:.1f}".removesuffix(".0") + f" {unit}"


def parse_seconds(text: str) -> float:
    """Reads `5`, `5s`, `500 ms`, `2min`, `1h` or `30d`."""
    match = _TIME.fullmatch(text.strip().lower())
    if match is None or match[2] not in _SECONDS:
        raise ValueError(f"{text!r} is not a time; write it like 5, 5s, 500ms or 2m")
    return float(match[1]) * _SECONDS[match[2]]


def parse_path(path: str | os.PathLike[str], scheme: str = "file") -> Path:
    """Reads a path that no shell has seen, with its `~` and `$VARIABLE`, or as `scheme:///path`."""
    given = os.fspath(path)
    text = re.sub(rf"^{scheme}:(//)?+(?=[/~$])", "", given.strip(), flags=re.IGNORECASE)
    if not text or "\0" in text or re.match(r"[\w+.-]+:[/\\]|[\w.-]*:\d+$", text):
        raise ValueError(f"{given!r} is not a path; write it like /var/lib/name")
    if text[0] in "\"'\u201c\u2018":
        raise ValueError(f"{given!r} has quotes as part of the path; remove them")

    def value_of(variable: re.Match[str]) -> str:
        if value := os.environ.get(variable[1] or variable[2]):
            return value
        raise ValueError(f"{given!r} has {variable[0]}, which is not set; write the whole path")

    # A directory may really have a $ in its name.
    head, dollar, tail = text.rpartition("$")
    if not (text[0] == "/" and os.path.exists(head + dollar + tail.partition("/")[0])):
        text = _VARIABLE.sub(value_of, text)
    text = os.path.expanduser(text)
    if text.startswith("~"):
        raise ValueError(f"{given!r} starts with a home directory that does not exist")
    return Path(text).absolute()


def printable(text: str) -> str:
    """Escapes whatever would act on a terminal or start a new log line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
