"""Reads from SGLang's arguments and environment whatever may change the KV."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch
from sglang.kernels.ops.quantization.fp8_kernel import is_fp8_fnuz
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.environ import EnvField, Envs, envs
from sglang.srt.runtime_context import get_context

from ucmd.engine_shims.common.effects import Setting
from ucmd.engine_shims.common.parts import PROVENANCE, Parts, processor_of
from ucmd.engine_shims.sglang.contract import VERSION
from ucmd.engine_shims.sglang.effects import SETTINGS, VARIABLES
from ucmd.engine_shims.sglang.settings import setting

# Every namespace has these, even at their defaults. Changing the list would change every digest.
_CONSTANT = (
    *("device", "load_format", "model_impl", "json_model_override_args", "quantization"),
    *("modelopt_quant", "rl_quant_profile", "training_free_loop"),
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    *("linear_attn_backend", "linear_attn_prefill_backend", "linear_attn_decode_backend"),
    *("mamba_backend", "enable_deterministic_inference", "rl_on_policy_target"),
    *("mm_process_config", "image_processor_backend", "enable_precise_embedding_interpolation"),
    *("lora_target_modules", "experts_shared_outer_loras"),
)
# SGLang picks these for the model and the GPU, so they count as the operator gave them.
_PICKED = (
    *("enable_tf32_matmul", "fp4_gemm_runner_backend", "fp8_gemm_runner_backend", "is_embedding"),
    *("moe_a2a_backend", "moe_runner_backend", "ep_dispatch_algorithm"),
    *("flashinfer_a2a_dispatch_type", "prefill_kv_cache_dequant_dtype"),
)


def parts_of(model: Any, device: torch.device, has_fp8_kv: bool) -> Parts:
    parts, config = Parts(), model.hf_config.to_dict()
    deterministic = bool(
        setting("enable_deterministic_inference") or setting("rl_on_policy_target")
    )
    parts.add_settings(SETTINGS, _arguments(deterministic), deterministic)
    parts.add_settings(VARIABLES, _variables(deterministic), deterministic)
    allowed = [name.strip() for name in envs.SGLANG_PLUGINS.get().split(",") if name.strip()]
    parts.add_plugins("sglang.srt.plugins", allowed or None, "sglang")
    if deterministic:
        parts.add_hardware(processor_of(device))
    uses_fp8 = has_fp8_kv or "index_topk" in config
    if (uses_fp8 or model.quantization) and is_fp8_fnuz():
        parts.add_fp8_format(torch.float8_e4m3fnuz)
    parts.add("engine", f"SGLang {VERSION}")
    parts.add("dtype", str(model.dtype))
    for name in _CONSTANT:
        parts.add(name, _text(setting(name)))
    if "longrope" in _text(config):  # Which of its two scalings applies may depend on this.
        parts.add("context_length", str(model.context_len))
    parts.add_digest("config", _text(config), config)
    return parts


def _arguments(deterministic: bool) -> Iterator[Setting]:
    """Each is named with its section, as in `exec.moe.moe_runner_backend`."""
    given = get_context().server_args
    sections = namespace_of(type(given))
    for field in msgspec.structs.fields(given):
        name, default = f"{sections[field.name]}.{field.name}", field.default
        if field.default_factory is not msgspec.NODEFAULT:
            default = field.default_factory()
        raw, value = getattr(given, field.name), setting(field.name)
        if (field.name in _PICKED and not deterministic) or (raw is None and not value):
            value = raw
        if SETTINGS.has_parts_of(name):
            entries = json.loads(value) if isinstance(value, str) else value
            yield from (Setting(f"{name}.{key}", each, None) for key, each in entries.items())
        else:
            yield Setting(name, value, default)


def _variables(deterministic: bool) -> Iterator[Setting]:
    """SGLang reads some without declaring them, and so with no default."""
    declared = {name: each for name, each in vars(Envs).items() if isinstance(each, EnvField)}
    for name, field in declared.items():
        # One may also be set through an earlier name of its own, which only `get` knows.
        if VARIABLES.counts(name, deterministic):
            yield Setting(name, field.get(), field._resolve_default())
    for name, text in sorted(os.environ.items()):
        if name not in declared and VARIABLES.of(name):
            yield Setting(name, text, None)


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        kept = {str(name): _text(item) for name, item in value.items() if name not in PROVENANCE}
        return json.dumps(kept, sort_keys=True)
    return str(sorted(value) if isinstance(value, set) else value)
