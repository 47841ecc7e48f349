"""How many bytes of keys and values a model keeps for each token."""

import json
from pathlib import Path
from typing import Any

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_MAX_CONFIG_BYTES = 16 << 20


def token_bytes(model: str) -> int:
    """`model` is a config.json, a folder with one, or a name on the Hugging Face hub.

    Layers with a window or a recurrent state count as nothing, as their share of a long prompt is
    small.
    """
    try:
        with _config_path(model).open(encoding="utf-8-sig") as file:
            return _from_config(json.loads(file.read(_MAX_CONFIG_BYTES)))
    except KeyError as missing:
        problem = f"its configuration has no {missing}"
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        problem = str(error).partition("\n")[0]
    raise ValueError(f"--model {model}: {problem}; give its config.json, or --block-size")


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


def _from_config(whole: dict[str, Any]) -> int:
    config = {**whole, **(whole.get("text_config") or {})}
    layers = int(config["num_hidden_layers"])
    layers = (config.get("layer_types") or []).count("full_attention") or layers
    if config.get("kv_lora_rank"):  # Latent attention keeps one compressed vector.
        values = int(config["kv_lora_rank"]) + int(config["qk_rope_head_dim"])
    else:
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        values = 2 * int(config.get("num_key_value_heads") or heads) * int(head_size)
    if min(layers, values) < 1:
        raise ValueError("its configuration has no layer of attention")
    dtype = config.get("dtype") or config.get("torch_dtype")
    return layers * values * _DTYPE_BYTES.get(str(dtype), 2)
