"""The connector's options, and the engine's settings that it corrects or refuses at start-up."""

import logging
from typing import Any, NoReturn

from pydantic import Field
from vllm.logger import init_logger

from ucmd import Client
from ucmd.engine_shims.common.options import CommonOptions, RequestOptions, task_label
from ucmd.engine_shims.common.versions import UnsupportedEngine

log = init_logger("vllm.ucmd")  # Under vLLM's name, so that it follows vLLM's logging settings.

_ROTARY = "rotary_embedding"


class Options(CommonOptions):
    """What `kv_connector_extra_config` may hold."""

    blend: bool = False
    layer_wise: bool = False
    recurrent_checkpoints: bool = True
    wait_seconds: float = Field(5.0, ge=0, le=600)


def read_options(config: Any) -> Options:
    return Options.read(config.kv_transfer_config.kv_connector_extra_config)


def task_of(request: Any, default: str) -> str:
    extra = request.sampling_params and request.sampling_params.extra_args
    return task_label(str(extra.get("ucmd_task", default))) if extra else default


def options_of(request: Any) -> RequestOptions:
    return RequestOptions.read(request.sampling_params and request.sampling_params.extra_args)


def connect(config: Any, role: str, rank: int | None = None) -> Client:
    """A client that names itself, and whose messages follow vLLM's logging settings."""
    ours = logging.getLogger("ucmd")
    ours.parent = log
    ours.setLevel(ours.level)  # It has cached what its last parent's level allowed.
    identity = {"engine": "vLLM", "role": role, "model": config.model_config.served_model_name}
    return Client(identity=identity if rank is None else {**identity, "rank": rank})


def refuse(what: str, remedy: str = "start vLLM without --kv-transfer-config") -> NoReturn:
    raise UnsupportedEngine(f"ucmd does not support {what}; {remedy}")


def check_settings(config: Any) -> None:
    read_options(config)
    model = config.model_config
    if model.is_diffusion:
        refuse("diffusion models")
    if not (config.cache_config.enable_prefix_caching or model.is_prefix_caching_supported):
        refuse("a model whose prefixes vLLM itself cannot cache")
    if config.attention_config.use_non_causal:
        refuse("non-causal attention")
    # That kernel takes MLA's heads for tokens, so the output depends on where a prefill begins.
    on_cpu = config.device_config.device_type == "cpu"
    if on_cpu and model.use_mla and config.compilation_config.is_custom_op_enabled(_ROTARY):
        refuse(
            "MLA with vLLM's rotary kernel for CPUs",
            f"""add --compilation-config '{{"custom_ops":["-{_ROTARY}"]}}'""",
        )


def check_outer_connector(config: Any, outer: Any) -> None:
    if read_options(config).layer_wise and outer is not config.kv_transfer_config:
        # The failure policy is then the outer connector's, and may end a request.
        refuse(f"layer_wise under a {outer.kv_connector}", "drop the option layer_wise")
    # vLLM keeps a step under way off the blocks of a load only if the outer connector loads.
    if config.kv_transfer_config.is_kv_consumer and not outer.is_kv_consumer:
        refuse(
            f"loading under a {outer.kv_connector} that is a {outer.kv_role}",
            "set its kv_role to kv_both",
        )
