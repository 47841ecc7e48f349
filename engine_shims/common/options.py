"""A shim's own options, which an operator writes as JSON in the engine's arguments."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, field_validator

from ucmd.engine_shims.common.versions import UnsupportedEngine
from ucmd.ipc.client.kv_cache import LONGEST_PIN_SECONDS
from ucmd.ipc.text import parse_seconds

_LONGEST_TASK_BYTES = 64
_SWITCH = TypeAdapter(bool)


class CommonOptions(BaseModel):
    """The options of every shim. A shim adds its own in a subclass."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    task: str = ""
    fixed_weights: bool = False

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """Raises UnsupportedEngine, which names the option at fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
        if not first["loc"]:
            raise UnsupportedEngine(f"ucmd's options must be a JSON object, not {given!r}")
        name = first["loc"][0]
        if name not in cls.model_fields:
            known = ", ".join(cls.model_fields)
            raise UnsupportedEngine(f"ucmd has no option {name!r}; it has {known}")
        rule = first["msg"].removeprefix("Input ")
        raise UnsupportedEngine(f"ucmd's option {name} {rule}, not {first['input']!r}")

    @field_validator("task", mode="before")
    @classmethod
    def _as_label(cls, task: object) -> object:
        return task_label(task or "") if isinstance(task, str | None) else task


class RequestOptions(NamedTuple):
    """What a served request asks of the cache, among its engine's extra parameters."""

    store: bool = True
    pin_seconds: float = 0

    @classmethod
    def read(cls, extra: object) -> Self:
        """Any user can send these, so a bad value raises nothing. It stores or pins nothing."""
        if not isinstance(extra, dict):
            return cls()
        store, seconds = extra.get("ucmd_store") is None, 0.0
        with contextlib.suppress(ValidationError):
            store = store or _SWITCH.validate_python(extra["ucmd_store"])
        with contextlib.suppress(KeyError, ValueError):
            seconds = min(parse_seconds(str(extra["ucmd_pin"])), LONGEST_PIN_SECONDS)
        return cls(store, seconds if store else 0)


def task_label(text: str) -> str:
    """A label is only a hint, and may come from the engine's users, so a bad one raises nothing."""
    return text.encode(errors="replace")[:_LONGEST_TASK_BYTES].decode(errors="ignore")
