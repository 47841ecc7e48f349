"""What a model keeps in the cache, from its configuration. What is not understood is refused."""

import json
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

_DTYPE_BYTES = {"float32": 4, "float": 4, "float16": 2, "bfloat16": 2, "None": 2}
_MAX_CONFIG_BYTES = 16 << 20
_RENAMED = ("num_hidden_layers", "num_attention_heads", "hidden_size", "layer_types")
# Keys that change what layers keep, in ways that only a model's own class can tell.
_NOT_PLAIN = re.compile(
    "window|attention_chunk|mamba|ssm|linear_|conv_|hybrid|layers?_types?|block_types|attn_type"
    "|_pattern|attn_layer|attention_layers|attention_interval|multi_query|num_kv_heads|kv_channels"
)
_UNKNOWN = re.compile("^index_|compress_r|cross_att|is_encoder_decoder|^swa_|^global_head_dim")
_WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_KEEP_NOTHING = ("mlp", "moe")

Config = dict[str, Any]


class ModelSize(NamedTuple):
    token_bytes: dict[int, int]  # By window in tokens, which is 0 for full attention.
    state_bytes: int = 0  # One checkpoint of every recurrent layer.


def model_size(model: str) -> ModelSize:
    """`model` is a config.json, a folder with one, or a name on the Hugging Face hub."""
    try:
        with _config_path(model).open(encoding="utf-8-sig") as file:
            return _size_of(_completed(json.loads(file.read(_MAX_CONFIG_BYTES))))
    except KeyError as missing:
        problem = f"its configuration has no {missing}"
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        problem = str(error).partition("\n")[0]
    raise ValueError(
        f"--model {model}: {problem}; give its config.json, or --block-size, "
        "or record its engine with `ucmctl trace`"
    )


def _config_path(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json":
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError("there is no such file, and a hub name needs huggingface_hub") from None
    return Path(hf_hub_download(model, "config.json"))


def _completed(whole: Config) -> Config:
    """The language model's settings, with those that its class fills in."""
    config = {**whole, **(whole.get("text_config") or {})}
    dtype = config.get("dtype") or config.get("torch_dtype") or whole.get("dtype")
    if "model_type" in whole and find_spec("transformers"):
        from transformers import CONFIG_MAPPING

        if whole["model_type"] in CONFIG_MAPPING:
            try:
                loaded = CONFIG_MAPPING[whole["model_type"]].from_dict(whole).get_text_config()
                renamed = {name: getattr(loaded, name, None) for name in _RENAMED}
            except Exception as error:  # Each class has errors of its own.
                raise ValueError(f"transformers cannot read it: {error}") from None
            given = {name: value for name, value in renamed.items() if value is not None}
            return {**loaded.to_dict(), **given, "dtype": dtype}
    if config.get("use_sliding_window") is False:
        config = {name: value for name, value in config.items() if "window" not in name}
    if set(config.get("layer_types") or ()) == {"full_attention"}:
        del config["layer_types"]
    for name in filter(_NOT_PLAIN.search, config):
        if config[name]:
            raise ValueError(f"it has {name}, which takes a transformers that knows this model")
    return {**config, "dtype": dtype}


def _size_of(config: Config) -> ModelSize:
    for name in filter(_UNKNOWN.search, config):
        if config[name]:
            raise ValueError(f"it has {name}, and what such layers keep is not known")
    value_bytes = _dtype_bytes(config["dtype"])
    usual = "sliding_attention" if config.get("sliding_window") else "full_attention"
    kinds = config.get("layer_types") or [usual] * min(int(config["num_hidden_layers"]), 1 << 12)
    own_settings = {int(n): own for n, own in (config.get("per_layer_config") or {}).items()}
    token_bytes, state_bytes = Counter[int](), 0
    # The last layers of some models read an earlier one's KV.
    for number, kind in enumerate(kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]):
        layer = config | own_settings.get(number, {})
        if kind in ("full_attention", "hybrid", *_WINDOW_KEYS):
            window = int(layer[_WINDOW_KEYS[kind]]) if kind in _WINDOW_KEYS else 0
            token_bytes[window] += _token_values(layer) * value_bytes
        elif kind not in ("linear_attention", "conv", *_KEEP_NOTHING):
            raise ValueError(f"what its {kind!r:.40} layers keep is not known")
        if kind in ("linear_attention", "conv", "hybrid"):
            inputs, state = _state_values(layer)
            state_dtype = layer.get("mamba_ssm_cache_dtype") or layer.get("mamba_ssm_dtype")
            state_value_bytes = _dtype_bytes(state_dtype or config["dtype"])
            state_bytes += inputs * value_bytes + state * state_value_bytes
    if min(token_bytes.values(), default=state_bytes) < 1:
        raise ValueError("its configuration has no layer of attention")
    return ModelSize(dict(token_bytes), state_bytes)


def _dtype_bytes(dtype: object) -> int:
    """With none named, an engine on a GPU takes 16 bits."""
    if str(dtype) not in _DTYPE_BYTES:
        raise ValueError(f"its dtype {dtype!r:.40} is not known")
    return _DTYPE_BYTES[str(dtype)]


def _token_values(layer: Config) -> int:
    if layer.get("kv_lora_rank"):  # Latent attention keeps one compressed vector.
        return int(layer["kv_lora_rank"]) + int(layer["qk_rope_head_dim"])
    heads = int(layer["num_attention_heads"])
    key_size = int(layer.get("head_dim") or layer["hidden_size"] // heads)
    value_size = int(layer.get("v_head_dim") or key_size)
    return int(layer.get("num_key_value_heads") or heads) * (key_size + value_size)


def _state_values(layer: Config) -> tuple[int, int]:
    """The last inputs of a layer's convolution, and its recurrent state."""

    def product(*names: str) -> int:
        return 1 if not names else int(layer[names[0]]) * product(*names[1:])

    if "linear_num_value_heads" in layer:  # Gated DeltaNet
        values = product("linear_num_value_heads", "linear_value_head_dim")
        channels = values + 2 * product("linear_num_key_heads", "linear_key_head_dim")
        kernel, state = layer["linear_conv_kernel_dim"], values * layer["linear_key_head_dim"]
    elif "linear_num_heads" in layer:  # Kimi's delta attention
        values = product("linear_num_heads", "linear_head_dim")
        channels, kernel = 3 * values, layer["linear_conv_kernel_dim"]
        state = values * layer["linear_head_dim"]
    elif "ssm_state_size" in layer:  # Mamba 2, as Nemotron names it
        values = product("mamba_num_heads", "mamba_head_dim")
        channels = values + 2 * product("n_groups", "ssm_state_size")
        kernel, state = layer["conv_kernel"], values * layer["ssm_state_size"]
    elif "mamba_d_state" in layer:  # Mamba 1, or with groups Mamba 2
        values = layer.get("mamba_d_ssm") or product("mamba_expand", "hidden_size")
        channels = values + 2 * layer.get("mamba_n_groups", 0) * layer["mamba_d_state"]
        kernel, state = layer["mamba_d_conv"], values * layer["mamba_d_state"]
    elif "conv_L_cache" in layer:
        channels, kernel, state = layer["hidden_size"], layer["conv_L_cache"], 0
    else:
        raise ValueError("what its recurrent layers keep is not known")
    return int(channels * (kernel - 1)), int(state)
