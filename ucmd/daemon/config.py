"""The daemon's settings, from a TOML file and from flags. docs/configuration.md lists them."""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from ucmd import _native
from ucmd.backends.memory.arena_plan import HUGE_PAGE_BYTES, Backing, StartError
from ucmd.backends.memory.numa import choose_placement
from ucmd.backends.shared.url import StoreUrl
from ucmd.backends.ssd.directory import DriveSpec
from ucmd.daemon import config_values as values
from ucmd.daemon import logs
from ucmd.ipc.text import format_size, parse_seconds, parse_size
from ucmd.ipc.wire.control import checked_path, own_sockets

_MAX_FILE_BYTES = 1 << 20
_SMALLEST_PAGE_BYTES = 4 << 10
_SWITCHES = ("lock", "ssd_compress", "ssd_shrink", "decline_stores")

Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
Seconds = Annotated[float, BeforeValidator(lambda value: parse_seconds(str(value)))]
_Word = BeforeValidator(lambda value: str(value).strip().lower())


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    socket: Path = Field(default_factory=lambda: own_sockets()[0])
    socket_group: Annotated[int | None, BeforeValidator(values.read_group)] = None
    socket_mode: Annotated[str, BeforeValidator(values.read_mode)] = "600"
    dram: Size | None = None
    page_size: Size = 16 << 10
    backing: Annotated[Backing, _Word] | None = None
    lock: bool | None = None
    numa: str = "auto"
    hbm: Annotated[dict[str, int], BeforeValidator(values.read_pools)] = Field(default_factory=dict)
    ssd_shrink: bool = False
    ssd: tuple[DriveSpec, ...] = ()
    ssd_writes_per_day: Size | None = Field(None, le=1 << 62)
    ssd_compress: bool = False
    store: Annotated[tuple[StoreUrl, ...], BeforeValidator(values.read_stores)] = ()
    store_wait: Seconds = Field(2.0, gt=0, le=60)
    policy: Annotated[str, _Word] = "adaptive"
    history: Size | None = Field(None, le=1 << 50)
    decline_stores: bool = True
    hold_seconds: Seconds = Field(5.0, gt=0, le=3600)
    quota: Annotated[dict[str, float], BeforeValidator(values.read_quotas)] = Field(
        default_factory=dict
    )
    pin_share: Annotated[float, BeforeValidator(values.read_pin_share)] = 0.25
    max_age: Annotated[float | None, BeforeValidator(values.read_age)] = None
    log_format: Annotated[logs.Format, _Word] = "auto"
    log_level: Annotated[logs.Level, _Word] = "info"
    metrics: Annotated[tuple[str, int] | None, BeforeValidator(values.read_address)] = None

    @field_validator("socket", mode="before")
    @classmethod
    def _check_socket(cls, path: object) -> Path:
        if not isinstance(path, str | Path):
            raise ValueError(f"{path!r} is not a path")
        return checked_path(path)

    @field_validator("ssd_writes_per_day", "history")
    @classmethod
    def _check_unit(cls, size: int | None) -> int | None:
        if size and size < _SMALLEST_PAGE_BYTES:
            raise ValueError(f"{size} bytes is too little to be meant; give a unit, like {size}G")
        return size

    @field_validator("page_size")
    @classmethod
    def _check_page_size(cls, size: int) -> int:
        if size.bit_count() != 1 or not _SMALLEST_PAGE_BYTES <= size <= HUGE_PAGE_BYTES:
            raise ValueError(f"{format_size(size)} is not a power of two from 4 KiB to 2 MiB")
        return size

    @field_validator("numa")
    @classmethod
    def _check_numa(cls, setting: str) -> str:
        choose_placement(setting)
        return setting.strip().lower()

    @field_validator("ssd", mode="before")
    @classmethod
    def _read_drives(cls, drives: object, info: ValidationInfo) -> tuple[DriveSpec, ...]:
        return values.read_drives(drives, info.data.get("ssd_shrink", False))

    @field_validator("policy")
    @classmethod
    def _check_policy(cls, name: str) -> str:
        if name not in _native.policy_names():
            raise ValueError(f"{name!r} is not one of {', '.join(_native.policy_names())}")
        return name


class Source(NamedTuple):
    """Where the settings came from, and where a reload finds them."""

    file: Path | None
    flags: Mapping[str, Any]

    def load(self) -> Config:
        return load_config(self.file, self.flags)

    def overridden(self) -> list[str]:
        """The flags that the file has too."""
        in_file = _by_key(self.file, _read(self.file)) if self.file else {}
        return [name.replace("_", "-") for name in in_file if self.flags.get(name) is not None]


def load_config(file: Path | None, flags: Mapping[str, Any]) -> Config:
    """Flags that were given win over the file."""
    given = {name: value for name, value in flags.items() if value is not None}
    settings = {**(_by_key(file, _read(file)) if file else {}), **given}
    if settings.get("socket_group", "") != "":
        settings.setdefault("socket_mode", "660")
    try:
        return Config.model_validate(settings)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = str(error["loc"][0])
        where = "--" + key.replace("_", "-") if key in given else f"{file}: {key}"
        if error["type"] == "value_error":
            raise StartError(f"{where}: {error['ctx']['error']}") from None
        raise StartError(f"{where}: {error['msg']}, not {error['input']!r}") from None


def _by_key(file: Path, table: dict[str, Any]) -> dict[str, Any]:
    """A key may be written as its flag is: `page-size`, or `no_lock = true`."""
    settings: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_").strip("_")
        if key.startswith("no_") and key[3:] in _SWITCHES:
            try:
                key, value = key[3:], not TypeAdapter(bool).validate_python(value)
            except ValidationError:
                raise StartError(f"{file}: {written} is true or false, not {value!r}") from None
        if key not in Config.model_fields:
            known = difflib.get_close_matches(key, Config.model_fields, 1)
            advice = f"did you mean {known[0]!r}?" if known else "see docs/configuration.md"
            if isinstance(value, dict) and not known:
                advice = f"settings go at the top of the file, under no [{written}]"
            raise StartError(f"{file}: unknown key {written!r}; {advice}")
        if key in settings:
            raise StartError(f"{file}: {key} is set twice, the second time as {written}")
        settings[key] = value
    return settings


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {format_size(_MAX_FILE_BYTES)}")
        return tomllib.loads(text)
    except OSError as error:
        raise StartError(f"cannot read {file}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise StartError(f"{file}: {error}; {_advise_on_syntax(text, str(error))}") from None
    except ValueError as error:
        raise StartError(f"cannot read {file}: {error}") from None


def _advise_on_syntax(text: str, error: str) -> str:
    """Pasted spaces and quotes may only look right. The line is not shown: it may be secret."""
    if place := re.search(r"line (\d+), column (\d+)", error):
        character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not character.isascii():
            return f"retype the {unicodedata.name(character, 'character').lower()} there"
    return 'write each setting like dram = "8G", with sizes and paths in quotes'
