"""`vllm serve`, and an OpenAI client for it."""

import contextlib
import os
import signal
import socket as sockets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import openai
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONNECTOR = '{"kv_connector":"ucmd","kv_role":"kv_both"}'
BLENDING = CONNECTOR[:-1] + ',"kv_connector_extra_config":{"blend":true}}'
_START_SECONDS = 600


class VllmServe(contextlib.ExitStack):
    """Returns at once, so that several can start side by side."""

    def __init__(self, model: str, flags: Sequence[str], env: Mapping[str, str]) -> None:
        super().__init__()
        # While vLLM imports, this keeps the kernel from giving its port to anyone else.
        reservation = self.enter_context(sockets.socket())
        reservation.setsockopt(sockets.SOL_SOCKET, sockets.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        self.model = model
        self.url = f"http://127.0.0.1:{port}"
        self._log = self.enter_context(tempfile.NamedTemporaryFile("r"))  # noqa: SIM115
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model),
            *("--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details", *flags),
        ]
        with open(self._log.name, "w") as log:
            self._process = subprocess.Popen(
                command, env={**os.environ, **env}, stdout=log, stderr=log, start_new_session=True
            )
        self.pid = self._process.pid
        self.callback(self._stop)
        self._client = self.enter_context(
            openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        )

    def wait_until_started(self) -> Self:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health"):
                return self
            time.sleep(0.2)
        raise RuntimeError(f"vllm serve did not start:\n{self.log()}")

    def complete(self, prompt: Sequence[int], new_tokens: int = 1, **options: Any) -> Any:
        return self._client.completions.create(
            model=self.model, prompt=list(prompt), max_tokens=new_tokens, temperature=0, **options
        )

    def samples(self, name: str) -> list[Any]:
        """Those of one Prometheus metric."""
        with urllib.request.urlopen(f"{self.url}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        return [each for family in families for each in family.samples if each.name == name]

    def counter(self, name: str) -> float:
        """Summed over its labels."""
        return sum(each.value for each in self.samples(name))

    def log(self) -> str:
        return Path(self._log.name).read_text()

    def send_signal(self, number: int) -> None:
        """To every one of its processes."""
        os.killpg(self._process.pid, number)

    def _stop(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            self.send_signal(signal.SIGKILL)
        self._process.wait()


class Server(VllmServe):
    """With the connector, and settings that suit a CPU."""

    def __init__(
        self, socket: Path, *flags: str, model: str = MODEL, kv_bytes: int = 512 << 20
    ) -> None:
        settings = [
            *("--kv-transfer-config", CONNECTOR, "--kv-cache-memory-bytes", str(kv_bytes)),
            *("--enforce-eager", "--dtype", "float32", "--max-model-len", "4096"),
        ]
        super().__init__(model, [*settings, *flags], {"UCM_SOCKET": str(socket)})


def cached_tokens(completion: Any) -> int:
    details = completion.usage.prompt_tokens_details
    return int(details.cached_tokens) if details else 0
