"""The identity of a model's blocks: engines share entries only if all of it is equal."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ucmd import _native
from ucmd.ipc.client.layout import BlockLayout
from ucmd.ipc.client.slices import describe_group
from ucmd.ipc.wire.description import compact_json, describe, digest_of, parse_description

_FORMAT = 1
_MAX_WINDOW = 1 << 31


@dataclass(frozen=True)
class Namespace:
    """A whole model: every group of layers, and every shard. It can be pickled.

    `model` must identify the weights, not merely name them. `shards` gives, for each shard's name,
    its layout in each group, or None where it has no layer of that group. `windows` gives each
    group's window in blocks: None for full attention, and 1 for a recurrent state. `facts` is
    whatever else changes the bytes.

    If the layouts have slices, it shares with the rest of its *family*: the namespaces that differ
    from it only in their shards and `layout_facts`. If there are any of those, they and the shards'
    names must determine the slices. A fact that is moved there keeps the namespace's stored blocks.

    `names` and `labels` are for operators, and have no effect on sharing or on equality. `names`
    is what they call the model, best first. `labels` is the readable parts of its identity, such
    as one entry for each setting. The daemon keeps 16 names and the first 16 KiB of labels.
    """

    model: str
    block_tokens: int
    shards: Mapping[str, Sequence[BlockLayout | None]]
    windows: Sequence[int | None] = (None,)
    facts: Mapping[str, str] = field(default_factory=dict)
    names: Sequence[str] = field(default=(), compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    layout_facts: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise TypeError(f"the model must be named by a non-empty str, not {self.model!r}")
        if operator.index(self.block_tokens) < 1:
            raise ValueError(f"block_tokens must be at least 1, not {self.block_tokens}")
        for what in ("facts", "labels", "layout_facts"):
            texts = getattr(self, what)
            if not all(isinstance(text, str) for text in (*texts, *texts.values())):
                raise TypeError(f"{what} must map str to str")
        if isinstance(self.names, str) or not all(isinstance(name, str) for name in self.names):
            raise TypeError(f"names must be a list of str, not {self.names!r}")
        if both := self.facts.keys() & self.layout_facts.keys():
            raise ValueError(f"{min(both)!r} is in both facts and layout_facts")
        layouts = [layout for shard in self.shards.values() for layout in shard if layout]
        if len({bool(layout.slices) for layout in layouts}) > 1:
            raise ValueError(
                "some layouts have slices and some have none; give them to all or none"
            )
        _check_count("groups", len(self.windows), _native.MAX_GROUPS)
        _check_count("shards", len(self.shards), _native.MAX_SHARDS)
        for name, shard in self.shards.items():
            if len(shard) != len(self.windows):
                raise ValueError(
                    f"shard {name!r} has {len(shard)} groups, "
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
    """The namespace as the daemon learns it. The digest is of its identity, in JSON."""
    parts, family = _common_parts(namespace), _family(namespace)
    parts["facts"] = {**namespace.facts, **namespace.layout_facts}
    parts["shards"] = {
        name: [layout and layout[:2] for layout in layouts]
        for name, layouts in namespace.shards.items()
    }
    if family and not namespace.layout_facts:
        parts["slices"] = digest_of(family).hex()
    identity = compact_json(parts)
    required = b"\n".join(filter(None, (identity, family)))
    if len(required) > _native.MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"the namespace takes {len(required)} bytes to describe, "
            f"and the limit is {_native.MAX_DESCRIPTION_BYTES}; shorten its name or its facts"
        )
    groups = [
        (int(window or 0), [layout.nbytes if layout else 0 for layout in layouts])
        for window, layouts in zip(namespace.windows, _by_group(namespace), strict=True)
    ]
    description = describe(required, namespace.names, namespace.labels)
    return _native.NamespaceSpec(digest_of(identity), groups, description)


def family_digest(namespace: Namespace) -> bytes:
    """The same for all the namespaces that share blocks with this one."""
    spec = native_spec(namespace)
    family = parse_description(spec.description).family
    return family if family and "@private:" not in namespace.model else spec.digest


def _common_parts(namespace: Namespace) -> dict[str, object]:
    return {
        "format": _FORMAT,
        "model": namespace.model,
        "block_tokens": int(namespace.block_tokens),
        "windows": [window and int(window) for window in namespace.windows],
        "facts": dict(namespace.facts),
    }


def _by_group(namespace: Namespace) -> list[tuple[BlockLayout | None, ...]]:
    return list(zip(*(namespace.shards[name] for name in sorted(namespace.shards)), strict=True))


def _family(namespace: Namespace) -> bytes:
    """The line of the description that names the family, or nothing if there are no slices."""
    groups = [
        describe_group(group, [layout.slices if layout else () for layout in layouts])
        for group, layouts in enumerate(_by_group(namespace))
    ]
    numbers = [number for _, own in groups for number in own]
    whole = _common_parts(namespace) | {"tensors": [tensors for tensors, _ in groups]}
    return compact_json([digest_of(compact_json(whole)).hex(), *numbers]) if numbers else b""


def _check_count(what: str, count: int, limit: int) -> None:
    if not 1 <= count <= limit:
        raise ValueError(f"a namespace has 1 to {limit} {what}, not {count}")
