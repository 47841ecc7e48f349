"""How a client names itself. The daemon may see neither its process nor its container."""

import os
import socket
from collections.abc import Mapping

import psutil

PROBE = "probe"  # The role of a client whose traffic is not the cache's.
FIELDS = ("engine", "role", "model", "rank", "pod", "process")
_LONGEST_CHARACTERS = 200


def own_identity(given: Mapping[str, object]) -> dict[str, str]:
    if unknown := given.keys() - set(FIELDS):
        raise ValueError(f"an identity has {', '.join(FIELDS)}, and no {min(unknown)!r}")
    # A pod's host name is its own name, unless it is on the host's network.
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    pod = os.environ.get("POD_NAME") or (socket.gethostname() if in_pod else "")
    fields = {"pod": pod, "process": psutil.Process().name(), **given}
    return read_identity({name: str(value) for name, value in fields.items()})


def read_identity(message: object) -> dict[str, str]:
    """Every field, as bounded text."""
    fields = message if isinstance(message, dict) else {}
    texts = {name: value if isinstance(value := fields.get(name), str) else "" for name in FIELDS}
    return {
        name: text[:_LONGEST_CHARACTERS].encode(errors="replace").decode()
        for name, text in texts.items()
    }


def display_name(identity: Mapping[str, str]) -> str:
    """Such as `vLLM worker 1 of llama in pod a-0`."""
    words = [identity["engine"] or identity["process"], identity["role"], identity["rank"]]
    words += ["of", identity["model"]] if identity["model"] else []
    words += ["in pod", identity["pod"]] if identity["pod"] else []
    return " ".join(filter(None, words))
