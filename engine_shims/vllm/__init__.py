"""A KV connector for vLLM: `--kv-transfer-config '{"kv_connector":"ucmd","kv_role":"kv_both"}'`.

Every vLLM process imports this module as a plugin, so it must work with any version of vLLM.
"""

from typing import Any

_CLASS = "UcmdConnector"


def register() -> None:
    """Tells vLLM the connector's name. Nothing more is imported unless an engine asks for it."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    for name in ("ucmd", _CLASS):  # MultiConnector finds a child's statistics by its class's name.
        KVConnectorFactory.register_connector(name, __name__, _CLASS)


def __getattr__(name: str) -> Any:
    if name != _CLASS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ucmd.engine_shims.vllm.contract import check_vllm

    check_vllm()
    from ucmd.engine_shims.vllm.connector import UcmdConnector

    globals()[_CLASS] = UcmdConnector
    return UcmdConnector
