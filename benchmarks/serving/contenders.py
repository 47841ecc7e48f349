"""What is compared. Each contender is a pair of servers, and perhaps a cache that they share."""

import contextlib
import json
import os
import socket as sockets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.serving.model import Model
from benchmarks.serving.traffic import SERVERS
from benchmarks.vllm.server import CONNECTOR, VllmServe, cached_tokens
from ucmd.ctl.private_daemon import private_daemon
from ucmd.ipc.wire import control

_SHARING_SECONDS = 300
# vLLM's block on a CPU. Its default of 256 would cost it the hits on a prompt's last blocks.
LMCACHE_CHUNK_TOKENS = 128
# No telemetry, and loopback only.
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Cache(NamedTuple):
    """A running cache, and what connects a server to it."""

    flags: Sequence[str] = ()
    env: Mapping[str, str] = {}
    pids: Sequence[int] = ()
    stored_bytes: Callable[[], int] = lambda: 0


@contextlib.contextmanager
def ucmd(memory_bytes: int, *flags: str) -> Iterator[Cache]:
    with private_daemon("--dram", f"{(memory_bytes >> 20) + 1}M", *flags) as socket:
        yield Cache(
            ["--kv-transfer-config", CONNECTOR],
            {"UCM_SOCKET": str(socket)},
            [control.ask(socket, "stats")["daemon"]["pid"]],
            lambda: control.ask(socket, "stats")["traffic"]["stored_bytes"],
        )


@contextlib.contextmanager
def lmcache(memory_bytes: int) -> Iterator[Cache]:
    """Its multiprocess server, which like ucmd is one cache for all the engines of a host."""
    with sockets.create_server(("127.0.0.1", 0)) as a, sockets.create_server(("127.0.0.1", 0)) as b:
        port, http_port = a.getsockname()[1], b.getsockname()[1]
    command = [
        *(f"{sys.prefix}/bin/lmcache", "server", "--host", "127.0.0.1", "--port", port),
        *("--http-host", "127.0.0.1", "--http-port", http_port, "--eviction-policy", "LRU"),
        *("--l1-size-gb", memory_bytes / 2**30, "--no-l1-use-lazy"),
        *("--chunk-size", LMCACHE_CHUNK_TOKENS, "--disable-observability"),
        *("--supported-transfer-mode", "auto", "--shm-name", f"lmcache-bench-{port}"),
    ]
    env = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1", "LMCACHE_LOG_LEVEL": "WARNING"}
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
        },
    }
    with subprocess.Popen(list(map(str, command)), env=os.environ | env, stdout=sys.stderr) as run:
        try:
            yield Cache(["--kv-transfer-config", json.dumps(connector)], env, [run.pid])
        finally:
            run.terminate()


# Each starts a cache with that many bytes of memory.
CACHES: dict[str, Callable[[int], contextlib.AbstractContextManager[Cache]]] = {"ucmd": ucmd}
if find_spec("lmcache"):
    CACHES["LMCache"] = lmcache
NO_CACHE = Cache()


class Pair(contextlib.ExitStack):
    """Returns at once, so that pairs can start side by side."""

    def __init__(self, model: Model, pool_bytes: int, flags: Sequence[str], cache: Cache) -> None:
        super().__init__()
        self._model, self._cache = model, cache
        flags = [
            *("--dtype", model.dtype, "--kv-cache-memory-bytes", str(pool_bytes)),
            # That fixes the pool, but vLLM still will not start unless this share of a GPU is free.
            *("--gpu-memory-utilization", "0.02", "--disable-uvicorn-access-log"),
            *cache.flags,
            *flags,
        ]
        env = {**_PRIVATE, **cache.env}
        self.servers = [
            self.enter_context(VllmServe(model.name, flags, env)) for _ in range(SERVERS)
        ]

    def wait_until_ready(self, prompt_tokens: int) -> None:
        """A cache may serve nothing at first: ucmd has to hash local weights."""
        first, second = (server.wait_until_started() for server in self.servers)
        deadline = time.monotonic() + _SHARING_SECONDS
        while self._cache is not NO_CACHE:
            prompt = np.random.default_rng().integers(self._model.vocabulary, size=prompt_tokens)
            first.complete(prompt.tolist())
            time.sleep(0.5)
            if cached_tokens(second.complete(prompt.tolist())):
                break
            if time.monotonic() > deadline:
                raise RuntimeError(f"the servers share nothing through the cache:\n{second.log()}")

    def first_token_on_a_hit(self, prompt: list[int]) -> float:
        """The seconds that an idle server takes for a prompt that the other has computed."""
        first, second = self.servers
        first.complete(prompt)
        time.sleep(0.5)
        start = time.perf_counter()
        cached = cached_tokens(second.complete(prompt))
        seconds = time.perf_counter() - start
        if not cached:
            raise RuntimeError(f"the cache did not keep a prompt:\n{second.log()}")
        return seconds

    def setting(self, name: str) -> str:
        """Of vLLM's cache, as a server reports it."""
        return str(self.servers[0].samples("vllm:cache_config_info")[0].labels[name])

    def usage(self) -> list[float]:
        """So far: each server's CPU seconds, the cache's, and the bytes that it has stored."""
        servers = [_cpu_seconds([each.pid]) for each in self.servers]
        return [*servers, _cpu_seconds(self._cache.pids), self._cache.stored_bytes()]


def _cpu_seconds(pids: Sequence[int]) -> float:
    """User and system time of every thread, in those processes and all their descendants."""
    roots = [psutil.Process(pid) for pid in pids]
    family = [each for root in roots for each in (root, *root.children(recursive=True))]
    return sum(
        times.user + times.system + times.children_user + times.children_system
        for times in map(psutil.Process.cpu_times, family)
    )
