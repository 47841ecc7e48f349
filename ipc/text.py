"""Sizes and users' text, as people type and read them."""

import re
from decimal import Decimal

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"(\d{{1,20}}(?:\.\d*)?|\.\d+)\s*(?:([{_PREFIXES}])I?)?B?", re.ASCII)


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


def printable(text: str) -> str:
    """Escapes whatever would act on a terminal or start a new log line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
