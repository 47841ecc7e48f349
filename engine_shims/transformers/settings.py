"""Everything but the weights that decides which keys and values a model computes."""

import json
from hashlib import sha256
from typing import Any

import torch
import transformers

# Where a model came from, and how it was stored there, changes nothing that it computes.
_PROVENANCE = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters")
_MODULE_MACHINERY = frozenset(vars(torch.nn.Module()))
_SCALARS = (bool, int, float, str, torch.dtype)


def settings(model: Any) -> dict[str, str]:
    """The facts of the namespace, kept apart so that a difference can be named."""
    config = model.config.to_dict()
    for name in _PROVENANCE:
        config.pop(name, None)
    device = model.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return {
        "engine": f"transformers {transformers.__version__}",
        "attention": str(model.config._attn_implementation),
        "autocast": str(autocast or "off"),
        "config": _digest(json.dumps(config, default=str)),
        "modules": _digest(repr([_describe(module) for module in model.modules()])),
    }


def _describe(module: torch.nn.Module) -> list[object]:
    """A module's class and plain attributes, such as an adapter's scale and whether it is on."""
    description: list[object] = [type(module).__qualname__]
    if hasattr(type(module), "from_pretrained"):  # A whole model's attributes are its provenance.
        return description
    attributes = vars(module)
    for name in sorted(attributes.keys() - _MODULE_MACHINERY):
        if (name[0] != "_" or name in _ADAPTER_SWITCHES) and _is_plain(attributes[name]):
            description += name, attributes[name]
    return description


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, _SCALARS)


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
