"""Derives the namespace from the engine's weights, configuration and workers."""

import secrets
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from vllm import envs

from ucmd import Namespace
from ucmd.engine_shims.common.fingerprint import fingerprint_in_background
from ucmd.engine_shims.common.identity import (
    EngineIdentity,
    known_names,
    remote_code,
    unidentified,
)
from ucmd.engine_shims.vllm.messages import Shard
from ucmd.engine_shims.vllm.parts import models_of, parts_of
from ucmd.engine_shims.vllm.settings import log, read_options
from ucmd.ipc.client.namespace import native_spec

# The others make weights up, or take them from somewhere other than the model's files.
_FILE_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("pt", "npcache", "mistral"),
}


def started_at(config: Any) -> float:
    """A time before the engine read any weights. vLLM names each instance after it."""
    return int(config.instance_id.partition("_dp")[0]) / 1e9


class Identity(EngineIdentity):
    """There is no namespace until the workers' shards have been added."""

    def __init__(self, config: Any, block_tokens: int, windows: Sequence[int | None]) -> None:
        model, since = config.model_config, started_at(config)
        code = {}
        if model.trust_remote_code:
            revisions = model.code_revision or model.revision, model.code_revision
            code = remote_code(model.model, model.hf_config.to_dict(), *revisions, since)
        super().__init__(
            kind=str(model.hf_config.model_type),
            names=known_names([model.served_model_name], model.model),
            parts=parts_of(config),
            weights=[_fingerprint(config, each) for each in models_of(config)],
            files=code,
            started_at=since,
            secret=secrets.token_hex(16),
            log=log,
        )
        self._block_tokens = block_tokens
        self._windows = windows
        self._has_shards = False

    def add_shards(self, shards: Iterable[Shard]) -> None:
        shards = list(shards)
        layouts = {shard.name: shard.layouts for shard in shards}
        packing = {shard.name: shard.packing for shard in shards}
        unsplit = max(shard.unsplit for shard in shards)
        # What is over a limit fails now, not in a request.
        native_spec(self.set_layout(self._block_tokens, layouts, self._windows, packing, unsplit))
        self._has_shards = True
        self.wait_briefly()

    def namespace(self) -> Namespace | None:
        return super().namespace() if self._has_shards else None


def _fingerprint(config: Any, model: Any) -> Future[str]:
    loading, source = config.load_config, model.model_weights or model.model
    if model is not config.model_config:
        loading = config.speculative_config.draft_load_config or loading
    if setting := _lets_weights_change(config):
        reason = f"{setting} lets the weights change; if they never do, set fixed_weights"
    elif loading.load_format not in _FILE_FORMATS:
        reason = f"--load-format {loading.load_format} does not take weights from the model's files"
    elif envs.VLLM_USE_MODELSCOPE and not Path(source).exists():
        reason = "a model from ModelScope is identified only if it is given by its path"
    else:
        return fingerprint_in_background(
            source,
            model.revision,
            hub_cache=loading.download_dir,
            unchanged_since=started_at(config),
        )
    return unidentified(reason)


def _lets_weights_change(config: Any) -> str | None:
    """Trainers update an engine's weights in these ways, and may reset its cache only later."""
    parallel = config.parallel_config
    if read_options(config).fixed_weights:
        return None
    if config.weight_transfer_config is not None:
        return "--weight-transfer-config"
    if parallel.distributed_executor_backend == "external_launcher":
        return "--distributed-executor-backend external_launcher"
    if not str(parallel.worker_cls).startswith("vllm."):
        return "--worker-cls"
    return "--worker-extension-cls" if parallel.worker_extension_cls else None
