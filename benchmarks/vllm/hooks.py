"""Times the connector's hooks inside a real vLLM engine, against vLLM's own work and `Client`.

The model has 32 narrow layers and blocks of 32 tokens, the smallest on a CPU. Decoding runs it;
the long prompts go through vLLM's scheduler and its calls to the connector with no forward pass.
"""

import inspect
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")

import numpy as np
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.request import Request

from benchmarks.prompts import fresh_keys
from benchmarks.report import print_table, wants_quick_run
from ucmd import Client
from ucmd.ctl.private_daemon import private_daemon

LAYERS, BLOCK_TOKENS, BLOCK_BYTES, REQUESTS = 32, 32, 512 << 10, 64
_POLL_SECONDS = 0.001  # vLLM's engine loop sleeps this long while it only waits for a load.


class Engine:
    """`seconds` sums the time in each of its parts, and in the scheduler's it includes hooks."""

    def __init__(self, folder: str, tokens: int) -> None:
        transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=256,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=LAYERS,
            num_attention_heads=1,
            max_position_embeddings=2 * tokens,
        ).save_pretrained(folder)
        self.llm = LLM(
            folder,
            load_format="dummy",
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            block_size=BLOCK_TOKENS,
            max_model_len=tokens + BLOCK_TOKENS,
            max_num_seqs=REQUESTS,
            kv_cache_memory_bytes=(tokens // BLOCK_TOKENS + 16 * REQUESTS) * BLOCK_BYTES,
            disable_log_stats=False,
            kv_transfer_config={
                "kv_connector": "ucmd",
                "kv_role": "kv_both",
                "kv_connector_extra_config": {"fixed_weights": True},
            },
        )
        self.core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self.runner = self.core.model_executor.driver_worker.model_runner
        self.seconds: Counter[str] = Counter()
        for side, connector in (
            ("scheduler hooks", self.scheduler.connector),
            ("worker hooks", get_kv_transfer_group()),
        ):
            for name, member in vars(type(connector)).items():
                if inspect.isfunction(member):
                    self._time(connector, name, "lookup" if "matched" in name else side)
        self._time(self.scheduler, "schedule", "scheduler")
        self._time(self.scheduler, "update_from_output", "scheduler")

    def _time(self, owner: object, name: str, part: str) -> None:
        method, seconds, now = getattr(owner, name), self.seconds, time.perf_counter

        def timed(*arguments: Any, **options: Any) -> Any:
            start = now()
            result = method(*arguments, **options)
            seconds[part] += now() - start
            return result

        setattr(owner, name, timed)

    def step_without_model(self) -> Any:
        orders = self.scheduler.schedule()
        self.runner.kv_connector.handle_preemptions(orders)
        return orders, self.runner.kv_connector.no_forward(orders)

    def add(self, prompt: list[int]) -> float:
        """Returns the seconds that vLLM's hasher takes."""
        request = Request("long", prompt, SamplingParams(max_tokens=1), None)
        start = time.perf_counter()
        request.block_hashes = self.core.request_block_hasher(request)
        seconds = time.perf_counter() - start
        self.scheduler.add_request(request)
        return seconds

    def clear(self) -> None:
        self.core.abort_requests(["long"])
        while self.scheduler.has_requests():
            self.scheduler.update_from_output(*self.step_without_model())
        assert self.scheduler.reset_prefix_cache()


def decode(engine: Engine, steps: int, random: np.random.Generator) -> dict[str, float]:
    """The mean seconds of each part in a step. The requests' saves fall due in turn."""
    llm = engine.llm.llm_engine
    sampling = SamplingParams(max_tokens=1000, ignore_eos=True, temperature=0)
    for number in range(REQUESTS):
        prompt = random.integers(2, 256, BLOCK_TOKENS + 2 * number).tolist()
        llm.add_request(str(number), {"prompt_token_ids": prompt}, sampling)
    for _ in range(4):
        llm.step()
    assert len(engine.scheduler.running) == REQUESTS
    engine.seconds.clear()
    for _ in range(steps):
        llm.step()
    parts = {part: seconds / steps for part, seconds in engine.seconds.items()}
    llm.abort_request(list(map(str, range(REQUESTS))))
    engine.clear()
    return parts


def save(engine: Engine, prompt: list[int]) -> float:
    """From the first chunk's scheduling until every block is in the daemon."""
    engine.add(prompt)
    start, left = time.perf_counter(), len(prompt)
    while left:
        left -= engine.step_without_model()[0].total_num_scheduled_tokens
    get_kv_transfer_group().unregister_kv_caches()  # As before a sleep, it waits for the saves.
    seconds = time.perf_counter() - start
    get_kv_transfer_group().restore_kv_caches()
    engine.clear()
    return seconds


def load(engine: Engine, prompt: list[int]) -> tuple[float, float, float]:
    """The seconds to hash, to look up, and from scheduling until the scheduler hears of the end."""
    hashing = engine.add(prompt)
    engine.seconds.clear()
    start = time.perf_counter()
    engine.scheduler.update_from_output(*engine.step_without_model())
    while not engine.scheduler.finished_recving_kv_req_ids:
        time.sleep(_POLL_SECONDS)
        engine.scheduler.update_from_output(*engine.step_without_model())
    seconds = time.perf_counter() - start
    assert engine.scheduler.requests["long"].num_computed_tokens == len(prompt) - 1
    engine.clear()
    return hashing, engine.seconds["lookup"], seconds


def timed(transfer: Callable[..., Any], keys: Any) -> float:
    start = time.perf_counter()
    assert transfer(keys, range(1, len(keys) + 1)).wait() == len(keys)
    return time.perf_counter() - start


def long_prompts(
    engine: Engine, tokens: int, rounds: int, random: np.random.Generator
) -> list[float]:
    """Medians, with the engine and a `Client` on the same tensors taking turns."""
    samples = []
    with Client(required=True) as client:
        kv = client.register("plain", engine.runner.kv_caches, BLOCK_TOKENS)
        for _ in range(2 + rounds):  # The first two fill the arena.
            prompt, keys = (
                random.integers(2, 256, tokens + 1).tolist(),
                fresh_keys(tokens // BLOCK_TOKENS),
            )
            samples.append(
                (
                    save(engine, prompt),
                    *load(engine, prompt),
                    timed(kv.store, keys),
                    timed(kv.load, keys),
                )
            )
    return list(map(statistics.median, zip(*samples[2:], strict=True)))


def main() -> None:
    tokens, steps, rounds = (2048, 2, 1) if wants_quick_run(__doc__) else (32_768, 64, 15)
    nbytes, random = tokens // BLOCK_TOKENS * BLOCK_BYTES, np.random.default_rng(0)
    with (
        private_daemon("--dram", str(max(4 * nbytes, 512 << 20))) as socket,
        tempfile.TemporaryDirectory() as folder,
    ):
        os.environ["UCM_SOCKET"] = str(socket)
        engine = Engine(folder, tokens)
        saving, hashing, lookup, loading, store, plain_load = long_prompts(
            engine, tokens, rounds, random
        )
        parts = decode(engine, steps, random)
    hooks = parts["scheduler hooks"] + parts["worker hooks"]
    own = parts["scheduler"] - parts["scheduler hooks"]
    print("A step:", ", ".join(f"{part} {time * 1e6:.0f} µs" for part, time in parts.items()), "\n")
    rows = [
        [
            f"A step with {REQUESTS} requests",
            f"{hooks * 1e6:.0f} µs",
            f"{own * 1e6:.0f} µs to schedule",
            f"{hooks / own:.2f}",
        ],
        [
            f"Lookup of {tokens:,} tokens",
            f"{lookup * 1e3:.2f} ms",
            f"{hashing * 1e3:.2f} ms to hash",
            f"{lookup / hashing:.2f}",
        ],
    ]
    for name, ours, plain in ("Save", saving, store), ("Load", loading, plain_load):
        speeds = f"{nbytes / ours / 1e9:.1f} GB/s", f"{nbytes / plain / 1e9:.1f} GB/s by `Client`"
        rows.append([f"{name} of {nbytes >> 20} MiB", *speeds, f"{plain / ours:.2f}"])
    print_table(["Measure", "Connector", "Against", "Ratio"], rows)


if __name__ == "__main__":
    main()
