"""Names the parts in which two namespaces differ, if they seem meant to be one."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ucmd.ctl.doctor.finding import Finding, Stats, warning
from ucmd.ipc.wire.description import UNSPLIT_LABEL

_MOST_COMPARED = 64
_MOST_PARTS = 5
_MAX_VALUE_CHARACTERS = 80
_MAX_DEPTH = 4
_SPLIT_PARTS = ("shards", "slices", "packing of", "all shards", "HiCache pool")

Difference = tuple[str, str | None, str | None]  # A part, and its two values.


def check(spaces: list[Stats]) -> Iterator[Finding]:
    spaces = sorted(spaces, key=lambda space: -space["clients"])[:_MOST_COMPARED]
    parts = {space["digest"]: dict(_flatten("", space["description"], 0)) for space in spaces}
    reported = set()
    for space in filter(lambda space: space["clients"] or _hit_elsewhere(space), spaces):
        rivals = [
            (_causes(_differences(parts[space["digest"]], parts[other["digest"]])), other)
            for other in spaces
            if other["family"] != space["family"]
            and (_hit_elsewhere(space) or _kind(other) == _kind(space))
        ]
        if not rivals:
            continue
        differing, other = min(rivals, key=lambda rival: len(rival[0]))
        if (pair := frozenset((other["family"], space["family"]))) not in reported:
            reported.add(pair)
            differences = [
                f"{_short(part)}: {_short(ours)} against {_short(theirs)}"
                for difference in differing
                for part, ours, theirs in _in_detail(difference, space["labels"], other["labels"])
            ]
            more = f", and {len(differences) - _MOST_PARTS} more" * (len(differences) > _MOST_PARTS)
            yield warning(
                f"Namespaces {space['digest'][:8]} and {other['digest'][:8]} share nothing. "
                f"They differ in {'; '.join(differences[:_MOST_PARTS])}{more}.",
                _advice(space, other, differing),
            )


def _causes(differing: list[Difference]) -> list[Difference]:
    """How the model is split keeps two namespaces apart only if nothing else does."""
    others = [each for each in differing if not each[0].startswith(_SPLIT_PARTS)]
    return others or differing


def _advice(space: Stats, other: Stats, differing: list[Difference]) -> str:
    if any("@private:" in each["model"] for each in (space, other)):
        return "An engine whose weights may have changed shares with no other. Its log says why."
    reason = space["labels"].get(UNSPLIT_LABEL) or other["labels"].get(UNSPLIT_LABEL)
    if reason and all(each[0].startswith(_SPLIT_PARTS) for each in differing):
        return f"Engines of other parallel sizes cannot share this model: {reason}."
    return "If they should share, start both engines with the same weights and settings."


def _hit_elsewhere(space: Stats) -> bool:
    return bool(space["missed_blocks"]["other_namespace"])


def _kind(space: Stats) -> str:
    return str(space["model"]).partition("@")[0]


def _flatten(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    """A fact may be JSON itself, such as a model's configuration."""
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        for key, inner in value.items():
            yield from _flatten(f"{path}.{key}" if depth else key, inner, depth + 1)
    else:
        yield path.removeprefix("facts."), str(value)


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> list[Difference]:
    return [
        (part, ours.get(part), theirs.get(part))
        for part in sorted({*ours, *theirs}, key=lambda part: (part.startswith("shards"), part))
        if ours.get(part) != theirs.get(part)
    ]


def _in_detail(
    difference: Difference, ours: dict[str, str], theirs: dict[str, str]
) -> list[Difference]:
    """A fact that is only a digest has labels for its entries, as `config` has `config.dtype`."""
    prefix = f"{difference[0]}."
    entries = [
        {name: text for name, text in labels.items() if name.startswith(prefix)}
        for labels in (ours, theirs)
    ]
    details = _differences(*entries) if all(entries) else []
    return details or [difference]


def _short(value: str | None) -> str:
    return "unset" if value is None else value[:_MAX_VALUE_CHARACTERS]
