"""Reads one setting's value as people type it, or raises ValueError with the cause."""

import contextlib
import grp
import os
import re
from collections.abc import Iterator
from urllib.parse import quote

from ucmd import _native
from ucmd.backends.shared.url import StoreUrl, known_schemes
from ucmd.backends.ssd.directory import DriveSpec
from ucmd.ipc.text import parse_path, parse_seconds, parse_size

_DRIVE_BYTES = range(1 << 20, 16 << 40)
_MOST_PIN_SHARE = 0.5
_LONGEST_AGE_SECONDS = 10 * 365 * 86400
_MAX_QUOTAS = 32
_MAX_GROUP_ID = (1 << 32) - 2
_VARIABLE = re.compile(r"\$\{(\w+)\}", re.ASCII)
_MODES = {"600": 0o600, "660": 0o660, "666": 0o666}
# A name has no sign of a list. It may have a colon, as in qwen3:8b.
_QUOTA = re.compile(r"(?!.*:\s*[0-9.]+\s+[^\s%])([^,;]+?)\s*:\s*([0-9]{1,3}(?:\.[0-9]+)?)\s*%")
_GPU = re.compile(r"[0-9]{1,3}|(GPU|MIG)-[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
# What ends an item of a list that is written as one text. The group is what separates it.
_AFTER_SIZE = r"(?i):\s*(?:[0-9.]+\s*[KMGTP]i?|[0-9]{7,})B?([\s,;]+)(?=$|.*:)"
_AFTER_SHARE = r":\s*[0-9.]+\s*%([\s,;]+)"


def read_mode(mode: object) -> str:
    """TOML gives 0o660 as the number 432."""
    for digits, number in _MODES.items():
        if mode == number or re.fullmatch(f"(0o?)?{digits}", str(mode).strip()):
            return digits
    raise ValueError(f'{mode!r} is not one of "600", "660" and "666"')


def read_group(group: object) -> int | None:
    """A number needs no entry in /etc/group, which a container's image often lacks."""
    name = "" if group is None else str(group).strip()
    if not name:
        return None
    with contextlib.suppress(KeyError, ValueError):
        return grp.getgrnam(name).gr_gid
    if re.fullmatch("[0-9]{1,10}", name) and int(name) <= _MAX_GROUP_ID:
        return int(name)
    raise ValueError(f"there is no group {name!r}")


def read_address(address: object) -> tuple[str, int] | None:
    if address in (None, False, ""):
        return None
    text = re.sub("^http://|/(metrics)?$", "", str(address).strip())
    found = re.fullmatch(r"(?:\[?([\w.:%-]*?)\]?:)?([0-9]{1,5})", text)
    if not (found and 0 < int(found[2]) < 1 << 16):
        raise ValueError(f"{address!r} is not HOST:PORT, like 127.0.0.1:9469")
    return found[1] or "127.0.0.1", int(found[2])


def read_pools(pools: object) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for pool in _items(pools, _AFTER_SIZE):
        gpu, colon, size = (part.strip() for part in pool.partition(":"))
        if not (colon and _GPU.fullmatch(gpu)):
            raise ValueError(
                f"{pool!r} is not GPU:SIZE, like 0:8G, "
                "with a GPU's number or UUID, or a MIG device's UUID"
            )
        if gpu in sizes:
            raise ValueError(f"GPU {gpu} is given twice")
        sizes[gpu] = parse_size(size)
    if len(sizes) > _native.MAX_POOLS:
        raise ValueError(f"there can be {_native.MAX_POOLS} pools at most, not {len(sizes)}")
    return sizes


def read_drives(drives: object, may_shrink: bool) -> tuple[DriveSpec, ...]:
    specs: dict[str, DriveSpec] = {}
    for drive in _items(drives, _AFTER_SIZE):
        directory, _, text = (part.strip() for part in drive.rpartition(":"))
        if not directory:
            raise ValueError(f"{drive!r} is not DIR:SIZE, like /mnt/nvme/ucmd:500G")
        location = os.path.abspath(parse_path(directory))
        if re.search(r"[,;:\s][/~$]", directory.removeprefix("file:")) and not os.path.isdir(
            location
        ):
            raise ValueError(f"{drive!r} needs a size for each directory, like /a:500G,/b:500G")
        size = parse_size(text) // _native.DRIVE_PAGE_BYTES * _native.DRIVE_PAGE_BYTES
        if size not in _DRIVE_BYTES:
            raise ValueError(f"{directory} must have from 1 MiB to under 16 TiB, not {text}")
        if location in specs:
            raise ValueError(f"{directory} is given twice")
        specs[location] = DriveSpec(location, size, may_shrink)
    if len(specs) > _native.MAX_DRIVES:
        raise ValueError(f"there can be {_native.MAX_DRIVES} at most, not {len(specs)}")
    return tuple(specs.values())


def read_stores(texts: object) -> tuple[StoreUrl, ...]:
    if not texts:
        return ()
    schemes = "|".join(map(re.escape, known_schemes()))
    before_url = rf"(?i)([\s,;]+)(?=$|(?:{schemes})://)"
    urls = tuple(StoreUrl.parse(_VARIABLE.sub(_quoted, text)) for text in _items(texts, before_url))
    if len(urls) > _native.MAX_STORES:
        raise ValueError(f"there can be {_native.MAX_STORES} at most, not {len(urls)}")
    return urls


def _quoted(variable: re.Match[str]) -> str:
    if variable[1] not in os.environ:  # Not named, since it could be part of a password.
        raise ValueError("a URL has a ${VARIABLE} that is not set; write a real $ as %24")
    return quote(os.fsencode(os.environ[variable[1]].strip()), safe="")


def read_quotas(quotas: object) -> dict[str, float]:
    shares: dict[str, float] = {}
    for quota in _items(quotas, _AFTER_SHARE):
        found = _QUOTA.fullmatch(quota)
        if not found or float(found[2]) > 100:
            raise ValueError(f"{quota!r} is not one MODEL:SHARE, like llama:25%")
        if found[1] in shares:
            raise ValueError(f"{found[1]!r} is given twice")
        shares[found[1]] = float(found[2]) / 100
    if len(shares) > _MAX_QUOTAS:
        raise ValueError(f"there can be {_MAX_QUOTAS} at most, not {len(shares)}")
    return shares


def read_pin_share(share: object) -> float:
    found = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]+)?)\s*(%?)", str(share).strip())
    if found and (value := float(found[1]) / (100 if found[2] else 1)) <= _MOST_PIN_SHARE:
        return value
    raise ValueError(f"{share!r} is not a share from 0% to {_MOST_PIN_SHARE:.0%}, like 25%")


def read_age(age: object) -> float | None:
    """0 is refused, since some mean no limit by it, and others that nothing is kept."""
    if age is None or str(age).strip().lower() in ("", "inf"):
        return None
    if not 1 <= (seconds := parse_seconds(str(age))) <= _LONGEST_AGE_SECONDS:
        raise ValueError(f"{age!r} is not from 1 s to 10 years; leave it out for no limit")
    return seconds


def _items(values: object, boundary: str) -> Iterator[str]:
    """The items of a list, of a table, or of a text with commas, semicolons or spaces.

    A path or a password may have those too, so a text is cut only at `boundary`'s group.
    """
    if isinstance(values, dict):
        values = [f"{key}:{value}" for key, value in values.items()]
    for value in values if isinstance(values, list | tuple) else [values] if values else []:
        text, start = str(value).strip(), 0
        for found in re.finditer(boundary, text, re.DOTALL):
            yield text[start : found.start(1)]
            start = found.end(1)
        if start == 0 or text[start:]:
            yield text[start:]
