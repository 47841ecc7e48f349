"""Gives the releases of vLLM before 0.35 three things that the connector relies on.

They are a notice before weights are reloaded, one before a sleep, and a handshake for each child
of a `MultiConnector`. Only a process that imports the connector is changed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

_workers: list[Any] = []


class WeightReloadValidator:
    def validate_weight_reload(self) -> None:
        raise NotImplementedError


@dataclass
class Handshakes(KVConnectorHandshakeMetadata):
    of_children: list[Any]


def install(tells_of_sleep: bool) -> None:
    MultiConnector.get_handshake_metadata = _gather_handshakes
    MultiConnector.set_xfer_handshake_metadata_pp_aware = _share_out_handshakes
    _on_next_handshake(lambda worker: _wrap_worker(worker, tells_of_sleep))


def loaded_models() -> list[Any]:
    models = [model for each in _workers for model in (each.get_model(), each.get_draft_model())]
    return [model for model in models if model is not None]


def _on_next_handshake(notice: Callable[[Any], None]) -> None:
    """A connector is never given its worker, but is asked for a handshake by it."""
    from vllm.v1.worker.gpu_worker import Worker  # The workers for CPUs and XPUs derive from it.

    handshake = Worker.get_kv_connector_handshake_metadata

    @wraps(handshake)
    def noticed(worker: Any) -> Any:
        if worker not in _workers:
            notice(worker)
        return handshake(worker)

    Worker.get_kv_connector_handshake_metadata = noticed


def _wrap_worker(worker: Any, tells_of_sleep: bool) -> None:
    _workers[:] = [worker]
    _precede(worker.model_runner, "reload_weights", _validate_reload)
    if not tells_of_sleep:
        _precede(worker, "sleep", _unregister_caches)


def _precede(owner: object, name: str, notice: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def preceded(*arguments: Any, **options: Any) -> Any:
        notice()
        return method(*arguments, **options)

    setattr(owner, name, preceded)


def _validate_reload() -> None:
    for model in loaded_models():
        for module in model.modules():
            if isinstance(module, WeightReloadValidator):
                module.validate_weight_reload()


def _unregister_caches() -> None:
    """The tensors wake at the same addresses, so nothing has to be restored."""
    outer = get_kv_transfer_group()
    for connector in getattr(outer, "sub_connectors", [outer]):
        if hasattr(connector, "unregister_kv_caches"):
            connector.unregister_kv_caches()


def _gather_handshakes(multi: Any) -> Handshakes:
    return Handshakes([child.get_handshake_metadata() for child in multi.sub_connectors])


def _share_out_handshakes(multi: Any, by_rank: dict[Any, Handshakes]) -> None:
    for number, child in enumerate(multi.sub_connectors):
        own = {rank: each.of_children[number] for rank, each in by_rank.items()}
        if own := {rank: each for rank, each in own.items() if each is not None}:
            child.set_xfer_handshake_metadata_pp_aware(own)
