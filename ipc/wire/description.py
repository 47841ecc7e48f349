"""The text that describes a namespace, as the daemon stores it.

It is lines of compact JSON: the identity, which alone is hashed, an array that names its family
and lists its slices, a string for each name, and an object of labels.
csrc/cache/description.h merges those that several engines give.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from ucmd import _native
from ucmd.ipc.client.keys import KEY_BYTES

MAX_NAMES = 16
UNSPLIT_LABEL = "shares only with its own split"  # It says why, for `ucmctl doctor`.
_MAX_NAME_CHARACTERS = 256
_MAX_LABEL_CHARACTERS = 160
_MAX_LABELS_BYTES = 16 << 10
_FAMILY = re.compile(r'\["([0-9a-f]{32})"')


class Description(NamedTuple):
    identity: str
    model: str
    names: list[str]
    labels: dict[str, str]
    family: bytes | None  # Its digest.


def digest_of(text: bytes) -> bytes:
    return sha256(text).digest()[:KEY_BYTES]


def compact_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def describe(required: bytes, names: Sequence[str], labels: Mapping[str, str]) -> bytes:
    """Names and labels are only for people, so too many are cut, and stop no engine."""
    distinct = dict.fromkeys(_shortened(name, _MAX_NAME_CHARACTERS) for name in names if name)
    lines = list(map(compact_json, distinct))[:MAX_NAMES]
    if labels:
        lines.append(compact_json(dict(_leading_labels(labels))))
    text = required
    for line in lines:
        if len(text) + len(line) < _native.MAX_DESCRIPTION_BYTES:
            text += b"\n" + line
    return text


def parse_description(text: bytes) -> Description:
    """A client wrote it, so whatever makes no sense is passed over."""
    identity, *lines = text.decode(errors="replace").split("\n")
    parts, values = _parse(identity), list(map(_parse, lines))
    model = str(parts.get("model", "")) if isinstance(parts, dict) else ""
    names = [value for value in values if isinstance(value, str)][:MAX_NAMES]
    labels = next((value for value in values if isinstance(value, dict)), {})
    family = next(filter(None, map(_FAMILY.match, lines)), None)
    texts = {key: str(each) for key, each in labels.items()}
    return Description(identity, model, names, texts, bytes.fromhex(family[1]) if family else None)


def _parse(line: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(line)


def _leading_labels(labels: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    room = _MAX_LABELS_BYTES
    for key, value in labels.items():
        label = _shortened(key, _MAX_LABEL_CHARACTERS), _shortened(value, _MAX_LABEL_CHARACTERS)
        room -= len(compact_json(label))
        if room < 0:
            return
        yield label


def _shortened(text: str, characters: int) -> str:
    """Ends in a hash of the whole, so that texts that differ still do."""
    if len(text) <= characters:
        return text
    ending = "..." + sha256(compact_json(text)).hexdigest()[:8]
    return text[: characters - len(ending)] + ending
