"""Derives the namespace from the engine's weights, settings and pools."""

from concurrent.futures import Future
from typing import Any

import psutil
import torch
from sglang.srt.distributed import communication_op
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import get_context, process_model_config

from ucmd import Namespace
from ucmd.engine_shims.common.fingerprint import fingerprint_in_background
from ucmd.engine_shims.common.identity import (
    EngineIdentity,
    known_names,
    remote_code,
)
from ucmd.engine_shims.sglang import plugin
from ucmd.engine_shims.sglang.parts import parts_of
from ucmd.engine_shims.sglang.settings import flag, setting
from ucmd.ipc.faults import log

# The others make weights up, or take them from somewhere other than the model's files.
_LOADS_FROM_FILES = (
    *("auto", "pt", "safetensors", "npcache", "gguf", "bitsandbytes", "mistral", "layered"),
    *("fastsafetensors", "runai_streamer"),
)
# With any of these, the KV can come from weights whose change no hook in this process sees.
_UNSEEN_ROUTES = (
    "remote_instance_weight_loader_start_seed_via_transfer_engine",  # Peers can write to them.
    "enable_dp_attention_local_control_broadcast",  # Other ranks' experts may change first.
    "disaggregation_decode_enable_radix_cache",  # A prefill engine computed the pages.
    "forward_hooks",
)
_SIGNS_OF_AN_UPDATE = {"model_path", "weight_version"}


class Identity(EngineIdentity):
    """Every rank makes the same calls in the same order, so they change namespace together."""

    def __init__(
        self,
        secret: str,
        fixed_weights: bool,
        device: torch.device,
        has_fp8_kv: bool,
        may_share_again: bool = True,
    ) -> None:
        model, since = process_model_config(), _started_at()
        parts = parts_of(model, device, has_fp8_kv)
        parts.unknown = parts.unknown or _why_unknown(fixed_weights)
        source = getattr(model, "model_weights", model.model_path)
        sources: dict[str, tuple[str, str | None]] = {}
        if model.model_path != setting("model_path"):  # An adapter that is merged into its base.
            sources["checkpoint"] = setting("model_path"), setting("revision")
        if setting("speculative_draft_model_path") not in (None, setting("model_path")):
            draft = "speculative_draft_model_path", "speculative_draft_model_revision"
            sources["draft"] = setting(draft[0]), setting(draft[1])
        if algorithm := setting("speculative_algorithm"):
            parts.add("speculation", str(algorithm))
        self._may_share_again = may_share_again and not (sources or parts.files)
        # Hashes tell these adapters apart by name and path alone. One loaded later has a random id.
        adapters = {each.lora_id: each.lora_path for each in setting("lora_paths") or ()}
        sources |= {f"adapter {name}": (path, None) for name, path in adapters.items()}
        files = {name: _fingerprint(*each, since) for name, each in sources.items()}
        if setting("trust_remote_code"):
            config = model.hf_config.to_dict()
            files |= remote_code(model.model_path, config, model.revision, None, since)
        super().__init__(
            kind=model.hf_config.model_type,
            names=known_names([setting("served_model_name")], setting("model_path")),
            parts=parts,
            weights=[] if parts.unknown else [_fingerprint(source, model.revision, since)],
            files=files,
            started_at=since,
            secret=secret,
            log=log,
        )
        self.adapter_ids = tuple(adapters)
        self._fixed_weights = fixed_weights
        self._signs = 0
        plugin.identities.add(self)
        if plugin.has_seen_an_update():  # It is being attached to a running server.
            self.weights_will_change()

    def namespace(self) -> Namespace | None:
        """None until the weights are fingerprinted."""
        if (signs := _count_signs()) != self._signs:
            self._signs = signs
            self.weights_will_change()
        return super().namespace()

    def cache_was_flushed(self) -> None:
        """Code that writes to the weights from outside SGLang has to flush afterwards."""
        if self.disowned or not self._fixed_weights:
            self._disown(
                "a flush or a new attachment may follow a weight update; "
                "if the weights never change, set fixed_weights"
            )

    def weights_will_change(self) -> None:
        self._disown("the weights were updated")

    def weights_will_be_released(self) -> None:
        if setting("enable_memory_saver") and not setting("enable_weights_cpu_backup"):
            self._disown("the weights' memory was released")

    def weights_were_read(self, update: Any, succeeded: bool, began: float) -> None:
        """A collective, after an update from disk. One that is to flush fails unless it has."""
        if not self._may_share_again:
            return
        is_whole = succeeded and update.load_format in (None, setting("load_format"))
        if all(communication_op.control_request_all_gather_object(is_whole and update.flush_cache)):
            self._signs = _count_signs()
            revision = process_model_config().revision
            self.reload_weights([_fingerprint(update.model_path, revision, began)])
            self.wait_briefly()

    def _disown(self, reason: str) -> None:
        if not self.disowned:
            log.warning("ucmd shares nothing with other engines from now on: %s", reason)
        self.disown_weights()


def _count_signs() -> int:
    """A client can name a new version of the weights without updating them through SGLang."""
    overrides = get_context().overrides_log()
    return sum(bool(_SIGNS_OF_AN_UPDATE & fields.keys()) for _, fields in overrides)


def _started_at() -> float:
    return psutil.Process().create_time()


def _why_unknown(fixed_weights: bool) -> str | None:
    for name, is_plain in (
        ("load_format", setting("load_format") in _LOADS_FROM_FILES),
        ("weight_cache_mode", setting("weight_cache_mode") == "off"),
    ):
        if not is_plain:
            return f"with {flag(name)} {setting(name)}, the weights are not the model's files"
    if not plugin.is_loaded() and (not fixed_weights or setting("lora_paths")):
        return (
            "SGLang has not loaded ucmd's plug-in, which sees updates of the weights; "
            "install ucmd with pip, and if SGLANG_PLUGINS is set, add ucmd to it"
        )
    if not fixed_weights and (route := next(filter(setting, _UNSEEN_ROUTES), None)):
        return f"{flag(route)} lets the weights change unseen; if they never do, set fixed_weights"
    return None


def _fingerprint(source: str, revision: str | None, since: float) -> Future[str]:
    """From 1.0, SGLang's usual loader records the folder that it read, wherever it found it."""
    recorded = getattr(loader, "loaded_checkpoint_files", lambda *_: None)
    folder, _ = recorded(source, revision) or (source, ())
    return fingerprint_in_background(
        folder, revision, hub_cache=setting("download_dir"), unchanged_since=since
    )
