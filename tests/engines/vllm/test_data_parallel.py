"""Two data-parallel replicas of one server share a prefix."""

import os
import subprocess
import sys

from huggingface_hub import snapshot_download

from benchmarks.vllm.server import MODEL, Server
from engines.vllm.engine import agree
from engines.vllm.host import Host
from engines.vllm.test_serving import ROOT, ask, text

_FLAGS = "--data-parallel-size=2", "--api-server-count=1"


def test_one_replica_continues_from_the_other():
    """It has no network but loopback, since vLLM's coordinator binds every address."""
    snapshot_download(
        MODEL,
        allow_patterns=["config.json", "*_config.json", "model.safetensors", "tokenizer.json"],
    )
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests:{os.environ['PYTHONPATH']}",
        "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Its presence lets replicas share a NUMA node.
    }
    command = [ROOT / "scripts/loopback-only", sys.executable, "-m", __name__]
    assert subprocess.run(command, env=environment).returncode == 0


if __name__ == "__main__":
    with Host() as host, Server(host.daemon.socket, *_FLAGS) as server:
        server.wait_until_started()
        cold, warm = (
            ask(host, server, text(0), extra_headers={"X-data-parallel-rank": rank})
            for rank in "01"
        )
        assert (cold.cached, warm.cached) == (0, 256), server.log()
        assert host.traffic("loaded_blocks") > 0  # And so not from the first replica's own cache.
        assert agree(warm, cold)
