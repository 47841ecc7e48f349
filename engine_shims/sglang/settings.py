"""The linker's options, and the engine's settings that it corrects or refuses at start-up."""

from typing import Any, NoReturn

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context

from ucmd.engine_shims.common.options import task_label
from ucmd.engine_shims.common.versions import UnsupportedEngine
from ucmd.ipc.faults import log

_TASK_PREFIX = "ucmd_task="
_SMALLEST_GOOD_PAGE = 16
_UNLINK = "start SGLang without ucmd"

# Each setting that is refused unless it is off, or is a size of 1.
_REFUSED = {
    "dcp_size": "decode context parallelism",
    "enable_kv_cache_sharding": "a KV cache sharded by page",
    "enable_unified_memory": "unified memory",
    "enable_int8_mamba_checkpoint": "int8 Mamba checkpoints",
    "enable_hisparse": "HiSparse",
    "dllm_algorithm": "diffusion models",
}
_ONLY_THROUGH_HICACHE = {
    "pp_size": "pipeline parallelism",
    "attn_cp_size": "context parallelism",
    "enable_prefill_cp": "prefill context parallelism",
}


def task_of(session_id: str | None, default: str) -> str:
    """The session id is all that a store is told of its request."""
    if not isinstance(session_id, str) or not session_id.startswith(_TASK_PREFIX):
        return default
    return task_label(session_id.removeprefix(_TASK_PREFIX).partition(";")[0])


def setting(name: str) -> Any:
    """A server argument as SGLang has resolved it. None if this release does not have it."""
    context = get_context()
    return context.config_leaf(name) if hasattr(context.server_args, name) else None


def client_identity() -> dict[str, object]:
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    model = setting("served_model_name") or setting("model_path")
    return {"engine": "SGLang", "role": "scheduler", "rank": rank, "model": model}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse(what: str, remedy: str = _UNLINK) -> NoReturn:
    raise UnsupportedEngine(f"ucmd does not support {what}; {remedy}")


def check_storage_settings() -> None:
    for name, what in _REFUSED.items():
        if _is_on(name):
            refuse(what, f"drop {flag(name)}")


def _is_on(name: str) -> bool:
    value = setting(name)
    return bool(value and (not name.endswith("_size") or value > 1))


def check_linker_settings(page_tokens: int) -> None:
    check_storage_settings()
    for name, what in _ONLY_THROUGH_HICACHE.items():
        if _is_on(name):
            refuse(f"{what} through its linker", f"use UcmdStorage, or drop {flag(name)}")
    config = setting("unified_cache_external_linker_config") or {}
    if config.get("prefetch_async_lookup") is False:
        log.warning("with prefetch_async_lookup off, ucmd does not ask its shared stores")
    if page_tokens < _SMALLEST_GOOD_PAGE:
        log.warning(
            "ucmd keeps one entry for each page, so --page-size %d wastes time and memory; "
            "pass --page-size 64",
            page_tokens,
        )


def keep_every_window() -> None:
    """SGLang would free all but a prompt's last window, so that no other suffix could hit."""
    frees_early = envs.SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS
    if not frees_early.is_set():
        frees_early.set(False)
