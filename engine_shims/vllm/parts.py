"""Reads from vLLM's configuration and environment whatever may change the KV."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import vllm
from pydantic.fields import FieldInfo
from vllm import envs
from vllm.platforms import current_platform

from ucmd.engine_shims.common.effects import Setting
from ucmd.engine_shims.common.parts import Parts, as_text, plain
from ucmd.engine_shims.vllm.effects import SETTINGS, VARIABLES
from ucmd.engine_shims.vllm.releases import hash_lookahead_tokens

# Every namespace has these, even at their defaults. Changing the lists would change every digest.
_MODEL_SETTINGS = (
    *("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl"),
    *("model_class_overrides", "code_revision", "runner_type"),
)
_CACHE_SETTINGS = (
    *("cache_dtype", "kv_cache_dtype_skip_layers", "kv_sharing_fast_prefill"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype"),
)
_MEDIA_SETTINGS = (
    *("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method"),
    *("mm_encoder_attn_dtype", "mm_hasher_algorithm"),
)
# vLLM fills these in with classes of its own, by the device and the model.
_CLASSES = ("parallel_config.worker_cls", "scheduler_config.scheduler_cls")


def parts_of(config: Any) -> Parts:
    parts, deterministic = Parts(), envs.VLLM_BATCH_INVARIANT
    parts.add_settings(SETTINGS, _settings(config), deterministic)
    parts.add_settings(VARIABLES, _variables(deterministic), deterministic)
    parts.add_plugins("vllm.general_plugins", envs.VLLM_PLUGINS, "vllm")
    if deterministic:
        parts.add_hardware(current_platform.get_device_name())
    if _uses_fp8(config):
        parts.add_fp8_format(current_platform.fp8_dtype())
    for name, value in _constant_parts(config).items():
        parts.add_short(name, as_text(value))
    return parts


def models_of(config: Any) -> list[Any]:
    """The model, and the draft model if there is one, whose KV is cached with it."""
    model, speculation = config.model_config, config.speculative_config
    draft = speculation and speculation.draft_model_config
    if draft is None:
        return [model]
    is_separate = draft.model != model.model or (
        speculation.method == "draft_model" and draft.revision != model.revision
    )
    return [model, draft] if is_separate else [model]


def _settings(section: Any, prefix: str = "") -> Iterator[Setting]:
    """Those that can count, by their path from `VllmConfig`. A mapping has one for each key."""
    entries: list[tuple[str, Any, Any]]
    if isinstance(section, Mapping):
        entries = [(key, value, None) for key, value in section.items()]
    else:
        fields = dataclasses.fields(section)
        entries = [(field.name, getattr(section, field.name, None), field) for field in fields]
    for key, value, field in entries:
        name = f"{prefix}{key}"
        is_section = isinstance(value, Mapping) or dataclasses.is_dataclass(value)
        is_vllms = name in _CLASSES and isinstance(value, str) and value.startswith("vllm.")
        if SETTINGS.has_parts_of(name) and (is_section or value is None):
            yield from _settings(value or {}, f"{name}.")
        elif SETTINGS.counts(name, deterministic=True) and not is_vllms:
            yield Setting(name, value, field and _default(field))


def _default(field: dataclasses.Field[Any]) -> Any:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True, validated_data={})
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def _variables(deterministic: bool) -> Iterator[Setting]:
    """Those that are set. vLLM reads a few without declaring them, and so with no default."""
    for name, text in sorted(os.environ.items()):
        if not VARIABLES.counts(name, deterministic):
            continue
        if read := envs.environment_variables.get(name):
            value = read()
            del os.environ[name]  # The function is the only record of the default.
            try:
                default = read()
            finally:
                os.environ[name] = text
            yield Setting(name, value, default)
        elif VARIABLES.of(name):
            yield Setting(name, text, None)


def _uses_fp8(config: Any) -> bool:
    """In the KV, in a sparse-attention indexer's keys, or in the layers that compute them."""
    model = config.model_config
    texts = str(config.cache_config.cache_dtype), str(model.hf_config.to_dict())
    return bool(model.quantization) or any("fp8" in text or "index_topk" in text for text in texts)


def _constant_parts(config: Any) -> dict[str, Any]:
    model, speculation = config.model_config, config.speculative_config
    parts = {
        "engine": f"vLLM {vllm.__version__}",
        "device": config.device_config.device_type,
        "load_format": config.load_config.load_format,
        "hash_block_tokens": config.cache_config.prefix_match_unit,
    }
    parts |= {name: getattr(model, name) for name in _MODEL_SETTINGS}
    parts |= {name: getattr(config.cache_config, name) for name in _CACHE_SETTINGS}
    if model.multimodal_config:
        parts |= {name: getattr(model.multimodal_config, name) for name in _MEDIA_SETTINGS}
    if (lookahead := hash_lookahead_tokens(config)) or len(models_of(config)) > 1:
        draft = speculation.draft_model_config
        parts["speculation"] = [speculation.method, lookahead]
        parts["draft"] = draft and [draft.quantization, draft.hf_config.to_dict()]
    architecture = plain(model.hf_config.to_dict())
    if "longrope" in str(architecture):  # Which of its two scalings applies depends on this.
        parts["max_model_len"] = model.max_model_len
    return parts | {f"config.{name}": value for name, value in architecture.items()}
