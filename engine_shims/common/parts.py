"""Turns an engine's settings into the facts of its namespace, and into labels for people."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from hashlib import sha256
from importlib.metadata import entry_points
from typing import Any

import torch

from ucmd.engine_shims.common.effects import Effect, Effects, Setting

PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")

_LONGEST_TEXT = 200
_HIDDEN = "hidden:"
# A key of a mapping that names a secret, or a URL with a password.
_SECRET = re.compile(
    r"(?:(?<!\w)(?:hf_|use_auth_|auth_|access_|session_)?token|api_?key|secret(?:_?key)?|password"
    r"""|credentials?|access_key(?:_id)?)\\*["']\s*:|://[^/\s"]+@""",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+|<lambda>|<locals>|__main__\.")


class Parts:
    """All but the weights and the layout. Engines share only if their `facts` are equal.

    Anyone who can ask the daemon for its stats can read both facts and labels.
    """

    def __init__(self) -> None:
        self.facts: dict[str, str] = {}
        self.layout_facts: dict[str, str] = {}  # These may differ, as `Namespace` says.
        self.labels: dict[str, str] = {}
        self.files: dict[str, str] = {}  # Paths whose contents count, by the setting's name.
        self.unknown: str | None = None  # Why no other engine can be known to be like this one.

    def add(self, name: str, text: str) -> None:
        self.facts[name] = self.labels[name] = _without_secret(name, text)

    def add_layout(self, name: str, text: str) -> None:
        self.layout_facts[name] = self.labels[name] = _without_secret(name, text)

    def add_short(self, name: str, text: str) -> None:
        """A long text is cut, and ends in its digest."""
        text = _without_secret(name, text)
        fits = len(text) <= _LONGEST_TEXT
        self.add(name, text if fits else f"{text[: _LONGEST_TEXT - 36]}... {digest(text)}")

    def add_digest(self, name: str, text: str, readable: Mapping[str, Any]) -> None:
        """A long text, such as a model's configuration, with a label for each of its entries."""
        self.add(name, digest(text))
        for key, value in plain(readable).items():
            self.labels[f"{name}.{key}"] = _without_secret(key, as_text(value))

    def add_settings(
        self, effects: Effects, settings: Iterable[Setting], deterministic: bool
    ) -> None:
        """Adds those that may change the KV. One at its default adds nothing."""
        for name, value, default in settings:
            if not effects.counts(name, deterministic) or plain(value) == plain(default):
                continue
            effect, text = effects.of(name), as_text(value)
            if _ADDRESS.search(text):
                self.unknown = f"{name} holds an object that no other process can recognise"
            elif effect is Effect.FILE:
                self.files[name.rpartition(".")[2]] = text
            elif effect is None and not isinstance(value, bool):
                self.add(name, _hidden(text))  # For all that is known, it is a password.
            else:
                self.add_short(name, text)

    def add_hardware(self, processor: str) -> None:
        """For an engine that promises the same bits in every run, which other kernels break."""
        self.add("processor", processor)
        self.add("torch", torch.__version__)

    def add_fp8_format(self, dtype: torch.dtype) -> None:
        """For an engine that uses fp8. Some GPUs read the same byte as another number."""
        if dtype is not torch.float8_e4m3fn:
            self.add("fp8 format", str(dtype))

    def add_plugins(self, group: str, allowed: Collection[str] | None, engine: str) -> None:
        """Another package's plug-in can replace any model or layer."""
        for plugin in entry_points(group=group):
            package = plugin.dist
            if package and package.name in ("ucmd", engine):
                continue
            if allowed is None or plugin.name in allowed:
                self.add(f"plug-in {plugin.name}", package.version if package else plugin.value)


def processor_of(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()} with {torch.get_num_threads()} threads"
    return str(torch.get_device_module(device).get_device_name(device))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(plain(value), sort_keys=True)


def plain(value: Any) -> Any:
    """The value as JSON's types, without the entries that say where a model came from."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if key not in PROVENANCE}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if isinstance(value, bool | int | float | None) else str(value)


def digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _without_secret(name: str, text: str) -> str:
    is_secret = not text.startswith(_HIDDEN) and _SECRET.search(f'"{name}": {text}')
    return _hidden(text) if is_secret else text


def _hidden(text: str) -> str:
    return _HIDDEN + digest(text)
