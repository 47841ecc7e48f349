"""Engines' URLs as people write them, in a flag or in a file."""

import io
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

Hosts = list[list[str]]  # The URLs of the engines on each host.

_MOST_FILE_BYTES = 1 << 20


class Sources(NamedTuple):
    """Where the engines of one role come from."""

    hosts: Hosts
    file: Path | None
    names: list[str]  # URLs whose host name has an address for each engine.

    def __bool__(self) -> bool:
        return any(self)


def parse_hosts(where: str, values: list[str]) -> Hosts:
    hosts = [_parse_host(where, value) for value in values]
    _check_distinct(where, hosts)
    return hosts


def parse_names(where: str, values: list[str]) -> list[str]:
    urls = [url for host in parse_hosts(where, values) for url in host]
    if any(url.startswith("https:") for url in urls):
        raise ValueError(f"{where} cannot use https, since no certificate names the addresses")
    return urls


def read_hosts(path: Path) -> Hosts:
    """A line for each host. A `#` begins a comment."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_FILE_BYTES + 1)
        if len(data) > _MOST_FILE_BYTES:
            raise ValueError(f"{path} is over the limit of 1 MiB")
        lines = [line.partition("#")[0] for line in io.StringIO(data.decode("utf-8-sig"), None)]
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8; save it as that") from None
    hosts = [
        _parse_host(f"{path}, line {number}", line.strip().removesuffix(","))
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    _check_distinct(str(path), hosts)
    return hosts


def _parse_host(where: str, value: str) -> list[str]:
    if "@" in value or "?" in value:  # Not quoted: it may be a secret.
        raise ValueError(
            f"{where}: a URL cannot have a user, a password or a query; "
            "the proxy passes on each client's Authorization header"
        )
    return [_base_url(where, text.strip()) for text in value.split(",")]


def _check_distinct(where: str, hosts: Iterable[list[str]]) -> None:
    for url, count in Counter(url for host in hosts for url in host).items():
        if count > 1:
            raise ValueError(f"{where}: {url} is given twice")


def _base_url(where: str, text: str) -> str:
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        name = (parts.hostname or "").encode("idna")
        valid = parts.scheme in ("http", "https") and name and parts.port != 0
    except ValueError:
        valid = False
    if not valid or len(text.split()) > 1 or not text.isascii() or not text.isprintable():
        raise ValueError(f"{where}: {text!r:.200} is not a URL; write it like http://10.0.0.1:8000")
    # OpenAI clients are given a base URL that ends in /v1, so people paste that.
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
