"""The identity of a model's blocks: engines share entries only if all of it is equal."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from ucmd import _native
from ucmd.ipc.keys import KEY_BYTES
from ucmd.ipc.layout import BlockLayout

_FORMAT = 1
_MAX_WINDOW = 1 << 31


@dataclass(frozen=True)
class Namespace:
    """A whole model: every group of layers, and every shard. It can be pickled.

    `model` must identify the weights, not merely name them. `shards` gives, for each shard's name,
    its layout in each group, or None where it has no layer of that group. `windows` gives each
    group's window in blocks: None for full attention, and 1 for a recurrent state. `facts` is
    whatever else changes the bytes.
    """

    model: str
    block_tokens: int
    shards: Mapping[str, Sequence[BlockLayout | None]]
    windows: Sequence[int | None] = (None,)
    facts: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise TypeError(f"the model must be named by a non-empty str, not {self.model!r}")
        if operator.index(self.block_tokens) < 1:
            raise ValueError(f"block_tokens must be at least 1, not {self.block_tokens}")
        if not all(isinstance(text, str) for text in (*self.facts, *self.facts.values())):
            raise TypeError("facts must map str to str")
        _check_count("groups", len(self.windows), _native.MAX_GROUPS)
        _check_count("shards", len(self.shards), _native.MAX_SHARDS)
        for name, layouts in self.shards.items():
            if len(layouts) != len(self.windows):
                raise ValueError(
                    f"shard {name!r} has {len(layouts)} groups, "
                    f"but there are {len(self.windows)} windows"
                )
        for group, window in enumerate(self.windows):
            if window is not None and not 1 <= operator.index(window) <= _MAX_WINDOW:
                raise ValueError(f"a window is None or at least 1 block, not {window}")
            if not any(layouts[group] for layouts in self.shards.values()):
                raise ValueError(f"no shard has a layer of group {group}")


def shard_number(namespace: Namespace, shard: str) -> int:
    return sorted(namespace.shards).index(shard)


def native_spec(namespace: Namespace) -> _native.NamespaceSpec:
    """The namespace as the daemon learns it. The digest is of its readable description."""
    windows = [window and int(window) for window in namespace.windows]
    parts = {
        "format": _FORMAT,
        "model": namespace.model,
        "block_tokens": int(namespace.block_tokens),
        "windows": windows,
        "shards": dict(namespace.shards),
        "facts": dict(namespace.facts),
    }
    description = json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()
    if len(description) > _native.MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"the namespace takes {len(description)} bytes to describe, "
            f"and the limit is {_native.MAX_DESCRIPTION_BYTES}; shorten its name or its facts"
        )
    shards = [namespace.shards[name] for name in sorted(namespace.shards)]
    groups = [
        (window or 0, [layout.nbytes if layout else 0 for layout in layouts])
        for window, layouts in zip(windows, zip(*shards, strict=True), strict=True)
    ]
    return _native.NamespaceSpec(sha256(description).digest()[:KEY_BYTES], groups, description)


def _check_count(what: str, count: int, limit: int) -> None:
    if not 1 <= count <= limit:
        raise ValueError(f"a namespace has 1 to {limit} {what}, not {count}")
