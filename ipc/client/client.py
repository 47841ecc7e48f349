"""The entry point for engines."""

import operator
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ucmd.ipc.client.kv_cache import KVCache, Layers
from ucmd.ipc.client.layout import TensorGroup
from ucmd.ipc.client.namespace import Namespace
from ucmd.ipc.client.open_namespaces import OpenNamespaces
from ucmd.ipc.client.runtime import Runtime
from ucmd.ipc.wire.control import SocketPath, candidate_sockets
from ucmd.ipc.wire.identity import own_identity

_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class Client:
    """A process's connection to the daemon at `socket`, by default the one in `UCM_SOCKET`.

    With no daemon it warns once, serves misses and reconnects in the background; with
    `required=True` it raises DaemonUnavailable instead. No wait for the daemon's answer outlasts
    `timeout` seconds. `copy_threads` is how many threads copy host tensors. `identity` names it
    in `ucmctl stats`, by any of `engine`, `role`, `model`, `rank` and `pod`.

    Any thread may use it. In a forked child it leaves the parent's attachment alone, and attaches
    afresh at its first use.
    """

    def __init__(
        self,
        socket: SocketPath | None = None,
        required: bool = False,
        *,
        timeout: float = 1.0,
        copy_threads: int | None = None,
        identity: Mapping[str, object] | None = None,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        if copy_threads is not None and operator.index(copy_threads) < 1:
            raise ValueError(f"copy_threads must be at least 1, not {copy_threads}")
        self._candidates = candidate_sockets(socket)
        self._timeout = timeout
        self._identity = own_identity(identity or {})
        self._namespaces = OpenNamespaces()
        self._copy_threads = copy_threads
        self._starting = threading.RLock()
        self._closed = False
        self._runtime: Runtime | None = None
        self._start(required)
        _clients.add(self)

    def register(
        self,
        model: str,
        tensors: Sequence[Any],
        block_tokens: int = 16,
        *,
        windows: Sequence[int | None] | None = None,
        facts: Mapping[str, str] | None = None,
        names: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        layers: Layers | None = None,
    ) -> KVCache:
        """Binds a whole model's KV tensors, each with the block as dimension 0, to the cache.

        With `windows`, `tensors` has one list of tensors for each group. `layers` has the same
        shape, and gives each tensor's layer for `Transfer.wait_layer`. By default that is its
        position in its list. `Namespace` explains the other arguments.
        """
        groups = _inspect_groups(tensors, grouped=windows is not None)
        namespace = Namespace(
            model,
            block_tokens,
            {"all": [group.layout if group else None for group in groups]},
            (None,) if windows is None else tuple(windows),
            dict(facts or {}),
            names,
            dict(labels or {}),
        )
        return KVCache(self, namespace, "all", groups, layers)

    def open(
        self,
        namespace: Namespace,
        tensors: Sequence[Any] | None = None,
        shard: str | None = None,
        *,
        layers: Layers | None = None,
    ) -> KVCache:
        """Binds a worker's tensors as one shard of a namespace, or with none, only looks it up."""
        if tensors is None:
            return KVCache(self, namespace, None, [])
        if shard is None and len(namespace.shards) == 1:
            (shard,) = namespace.shards
        if shard is None or shard not in namespace.shards:
            raise ValueError(f"shard must be one of {sorted(namespace.shards)}, not {shard!r}")
        groups = _inspect_groups(tensors, grouped=len(namespace.windows) > 1)
        found = [group and group.layout[:2] for group in groups]
        declared = [layout and layout[:2] for layout in namespace.shards[shard]]
        if found != declared:
            raise ValueError(
                f"the tensors have the layout {found}, "
                f"but shard {shard!r} is declared as {declared}"
            )
        return KVCache(self, namespace, shard, groups, layers)

    @property
    def connected(self) -> bool:
        runtime = self._live_runtime()
        return runtime is not None and runtime.link.session is not None

    @property
    def faults(self) -> dict[str, int]:
        """How often a call fell short, by reason: `detached`, `timeout` or `copy`."""
        return self._runtime.faults.counts() if self._runtime else {}

    def close(self) -> None:
        """Finishes the transfers under way, and detaches. Later calls are misses."""
        with self._starting:
            self._closed = True
            if self._runtime:
                self._finalizer.detach()
                self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, required: bool) -> None:
        runtime = Runtime(
            self._candidates,
            required,
            self._timeout,
            self._copy_threads,
            self._namespaces,
            self._identity,
        )
        self._finalizer = weakref.finalize(self, _close_unreferenced, runtime)
        self._runtime = runtime

    def _live_runtime(self) -> Runtime | None:
        if self._runtime is None:
            with self._starting:
                if self._runtime is None and not self._closed:
                    self._start(required=False)
        return self._runtime

    def _forked(self) -> None:
        self._starting = threading.RLock()
        if self._runtime:
            self._finalizer.detach()
            self._runtime.abandon()
            self._runtime = None


def _inspect_groups(tensors: Sequence[Any], grouped: bool) -> list[TensorGroup | None]:
    nested = isinstance(tensors, list | tuple) and all(isinstance(t, list | tuple) for t in tensors)
    if nested and tensors and (grouped or len(tensors) == 1):
        return [TensorGroup(group) if group else None for group in tensors]
    return [TensorGroup(tensors)]


def _close_unreferenced(runtime: Runtime) -> None:
    # The collector may run on one of the very threads that closing waits for.
    if threading.current_thread() is threading.main_thread():
        runtime.close()
    else:
        threading.Thread(target=runtime.close, name="ucmd-close", daemon=False).start()


def _after_fork() -> None:
    for client in _clients:
        client._forked()


os.register_at_fork(after_in_child=_after_fork)
