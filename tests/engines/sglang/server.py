"""A whole SGLang server, started with the documented flags, on loopback."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import requests

from engines.sglang.models import HICACHE_FLAGS, LINKER, LINKER_FLAGS, PAGE, STORAGE
from support.daemon import eventually
from support.stores import free_port

# torch_native is faster, but it reads a sliding window at the slots of the full-attention pool.
ON_CPU = (
    *("--device", "cpu", "--attention-backend", "triton", "--dtype", "float32"),
    *("--skip-tokenizer-init", "--skip-server-warmup", "--grammar-backend", "none"),
    *("--triton-attention-num-kv-splits", "1", "--sleep-on-idle"),
)


def linker(options, **config):
    return [*LINKER_FLAGS[:-1], json.dumps(LINKER | config | {"linker_extra_config": options})]


def hicache(options):
    return [
        *("--hicache-storage-prefetch-policy", "wait_complete"),
        # The only copy that cpu/site has a stand-in for.
        *("--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"),
        *HICACHE_FLAGS[:-1],
        json.dumps(STORAGE | {"prefetch_threshold": PAGE} | options),
    ]


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: np.ndarray  # Of the same few tokens, at each step.
    cached: int
    details: dict | None

    def distance(self, other):
        return np.abs(self.logprobs - other.logprobs).max()


class Server:
    def __init__(self, daemon, model, log, *flags, env=None, through=linker, **options):
        port = free_port()
        self._url, self._log = f"http://127.0.0.1:{port}", log
        self.model = model
        self._admin_key = secrets.token_hex(16)  # Weight updates need one.
        command = [
            *(sys.executable, "-m", "sglang.launch_server", "--model-path", model),
            *("--host", "127.0.0.1", "--port", port, "--page-size", PAGE, *ON_CPU, *flags),
            *("--admin-api-key", self._admin_key),
            *through(options),
        ]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, "UCM_SOCKET": str(daemon.socket), **(env or {})},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until_serving(self):
        eventually(self._serving, 280)

    def _serving(self):
        assert self._process.poll() is None, self.log()
        return "ready to roll" in self.log() and "Uvicorn running" in self.log()

    def log(self):
        return self._log.read_text()

    def metrics(self):
        return requests.get(f"{self._url}/metrics", timeout=30).text

    def post(self, path, **body):
        headers = {"Authorization": f"Bearer {self._admin_key}"}
        response = requests.post(f"{self._url}/{path}", json=body, headers=headers, timeout=60)
        assert response.ok, f"{response.text}\n{self.log()[-4000:]}"
        return response

    def flush(self):
        self.post("flush_cache?timeout=30")

    def generate(self, tokens, new_tokens=2, custom=None, **request):
        reply = self.post(
            "generate",
            input_ids=tokens,
            sampling_params={
                "temperature": 0,
                "max_new_tokens": new_tokens,
                "ignore_eos": True,
                "custom_params": custom,
            },
            return_logprob=True,
            token_ids_logprob=list(range(16)),
            **request,
        ).json()
        meta = reply["meta_info"]
        assert meta["finish_reason"]["type"] == "length", meta
        logprobs = np.array(meta["output_token_ids_logprobs"])[..., 0].astype(float)
        return Reply(
            reply["output_ids"], logprobs, meta["cached_tokens"], meta["cached_tokens_details"]
        )

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
