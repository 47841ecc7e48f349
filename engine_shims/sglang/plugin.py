"""Tells the linker and the storage backend what their interfaces do not, through SGLang's hooks.

In a process that has neither, the hooks do nothing.
"""

import inspect
import time
from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

if TYPE_CHECKING:
    from ucmd.engine_shims.sglang.events import Events
    from ucmd.engine_shims.sglang.identity import Identity
    from ucmd.engine_shims.sglang.owners import Owners

_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_WRAPPER = "sglang.srt.mem_cache.unified_cache.unified_cache_linker.UnifiedCacheLinkerWrapper"
_TREE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
_CONTROLLER = "sglang.srt.managers.cache_controller.HiCacheController"
_PUBLISHER = (
    "sglang.srt.managers.scheduler_components.kv_events_publisher.SchedulerKvEventsPublisher"
)
_REQUESTS = "sglang.srt.managers.req.Req", "sglang.srt.managers.schedule_batch.Req"  # 1.0, 0.5

# Any other public method of the updater is taken to write to the weights.
_LEAVE_WEIGHTS_ALONE = {
    *("init_weights_update_group", "destroy_weights_update_group", "get_weights_by_name"),
    *("flush_cache_after_weight_update", "record_weight_version_after_update"),
    *("resume_memory_occupation", "save_remote_model", "save_sharded_model"),
}
_READING_CHECKS = ("checksum", "raw_checksum", "snapshot", "compare")

identities: "WeakSet[Identity]" = WeakSet()
owners: "WeakSet[Owners]" = WeakSet()
_events: "WeakSet[Events]" = WeakSet()
_streams: list[
    tuple[Any, Any]
] = []  # The stream of KV events and the tree, if this rank publishes.
_targets: list[str] = []
_updates: list[bool] = []


def register() -> None:
    """SGLang calls it, as the entry point `ucmd` of `sglang.srt.plugins`."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    updater, request = _find(_UPDATER), next(filter(_find, _REQUESTS), None)
    if not (updater and request and _find(_CONTROLLER)):
        return  # A version that ucmd refuses, if anyone asks for it.
    methods = {
        name for name, _ in inspect.getmembers(updater, inspect.isfunction) if name[0] != "_"
    }
    hooks: dict[str, Callable[..., Any]] = {
        **{f"{_UPDATER}.{name}": _update for name in methods - _LEAVE_WEIGHTS_ALONE},
        f"{_UPDATER}.update_weights_from_disk": _reload,
        f"{_UPDATER}.check_weights": _check,
        f"{_UPDATER}.release_memory_occupation": _release_memory,
        f"{_CONTROLLER}.reset": _reset_hicache,
        f"{request}.__init__": _make_request,
    }
    if _find(f"{_PUBLISHER}.init_kv_events"):
        hooks[f"{_PUBLISHER}.init_kv_events"] = _open_stream
    if _find(f"{_WRAPPER}.prefetch"):
        hooks[f"{_WRAPPER}.prefetch"] = _enqueue
        hooks[f"{_WRAPPER}.offload_nodes"] = _offload
        hooks[f"{_WRAPPER}.release_request"] = _release_request
        hooks[f"{_TREE}.claim_kv_row"] = _claim_row
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    _targets[:] = hooks


def is_loaded() -> bool:
    """`SGLANG_PLUGINS` can leave it out, and SGLang only logs a hook that it fails to apply."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    return bool(_targets) and HookRegistry._patched.issuperset(_targets)


def has_seen_an_update() -> bool:
    return bool(_updates)


def add_events(events: "Events") -> None:
    """A backend can also be attached after the stream was opened."""
    _events.add(events)
    for stream, tree in _streams:
        events.start(stream, tree)


def _find(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _update(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Whatever becomes of the update, for one that fails may have written some of the weights."""
    _updates[:] = [True]
    for identity in identities:
        identity.weights_will_change()
    return original(*arguments, **keywords)


def _reload(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    began = time.time()
    reply = _update(original, updater, recv_req)
    for identity in identities:
        identity.weights_were_read(recv_req, reply.success, began)
    return reply


def _check(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    if recv_req.action in _READING_CHECKS:
        return original(updater, recv_req)
    return _update(original, updater, recv_req)


def _release_memory(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    if not recv_req.tags or "weights" in recv_req.tags:
        for identity in identities:
            identity.weights_will_be_released()
    return original(updater, recv_req)


def _reset_hicache(original: Callable[..., Any], controller: Any) -> Any:
    if flushed := getattr(getattr(controller, "storage_backend", None), "ucmd_flushed", None):
        flushed()
    return original(controller)


def _open_stream(
    original: Callable[..., Any], publisher: Any, *arguments: Any, **keywords: Any
) -> None:
    original(publisher, *arguments, **keywords)
    if publisher.enable_kv_cache_events:
        _streams[:] = [(publisher.kv_event_publisher, publisher.tree_cache)]
        for events in _events:
            events.start(*_streams[0])


def _enqueue(original: Callable[..., Any], wrapper: Any, req: Any) -> Any:
    if receiving := getattr(wrapper.cache_linker, "ucmd_receiving", None):
        with receiving(req):
            return original(wrapper, req)
    return original(wrapper, req)


def _offload(original: Callable[..., Any], wrapper: Any, node_ids: Any) -> Any:
    if offloading := getattr(wrapper.cache_linker, "ucmd_offloading", None):
        with offloading(wrapper.cache, node_ids):
            return original(wrapper, node_ids)
    return original(wrapper, node_ids)


def _release_request(original: Callable[..., Any], wrapper: Any, request: Any) -> Any:
    if finish := getattr(wrapper.cache_linker, "ucmd_finish", None):
        finish(request.rid)
    return original(wrapper, request)


def _claim_row(original: Callable[..., Any], tree: Any, req: Any) -> Any:
    """In the mode `layer_wise`, SGLang releases only the requests that it aborts."""
    finish = tree.linker and getattr(tree.linker.cache_linker, "ucmd_finish", None)
    if finish and req.finished():
        finish(req.rid)
    return original(tree, req)


def _make_request(original: Callable[..., Any], req: Any, *arguments: Any, **keywords: Any) -> None:
    """SGLang appends an adapter's id to the client's `extra_key`, so a client can pose as one."""
    original(req, *arguments, **keywords)
    if req.extra_key and req.lora_id is None:
        for identity in identities:
            if req.extra_key.endswith(identity.adapter_ids):
                req.extra_key += " with no adapter"
    for each in owners:
        each.follow(req)
    for events in _events:
        events.follow(req)
