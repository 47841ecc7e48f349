"""A real vLLM engine in a process of its own, which runs the functions that a test sends it."""

import contextlib
import multiprocessing
import os
import traceback
import uuid
from typing import NamedTuple

import numpy as np
import psutil
import torch

# Importing vLLM is half of an engine's start, so each is forked from a process that has done so.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker", __name__]
)
_SETTINGS = {
    "enforce_eager": True,
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "disable_log_stats": False,
}
_LONGEST_CALL_SECONDS = 500
TOLERANCE = 1e-4


def connector(role="kv_both", **options):
    return {"kv_connector": "ucmd", "kv_role": role, "kv_connector_extra_config": options}


class Reply(NamedTuple):
    cached: int  # Tokens of the prompt, from vLLM's own cache or from ucmd.
    tokens: list[int]
    logprobs: np.ndarray  # The highest few at each position.


def distance(ours, theirs):
    """Infinite if a log-probability is not a number."""
    return np.nan_to_num(np.abs(ours.logprobs - theirs.logprobs), nan=np.inf).max()


def agree(ours, theirs, tolerance=TOLERANCE):
    return ours.tokens == theirs.tokens and distance(ours, theirs) <= tolerance


class EngineError(Exception):
    """Carries the traceback from the engine's process."""


class Engine:
    def __init__(self, model, socket, log, env=None, network=None, **settings):
        self._log = log
        self._pipe, theirs = _PROCESSES.Pipe()
        env = {"UCM_SOCKET": str(socket), **(env or {})}
        settings = _SETTINGS | {"model": str(model), "kv_transfer_config": connector()} | settings
        self._process = _PROCESSES.Process(
            target=_serve, args=(theirs, log, env, network, settings)
        )
        self._process.start()
        theirs.close()

    def wait_until_started(self):
        self.block_tokens = self.receive()
        return self

    def send(self, function, *arguments, **options):
        """Has the engine's process call `function(llm, ...)`."""
        self._pipe.send((function, arguments, options))

    def receive(self):
        try:
            if not self._pipe.poll(_LONGEST_CALL_SECONDS):
                raise EngineError(f"the engine hangs:\n{self.log()}")
            failed, value = self._pipe.recv()
        except EOFError:
            raise EngineError(f"the engine died:\n{self.log()}") from None
        if failed:
            raise EngineError(value)
        return value

    def call(self, function, *arguments, **options):
        self.send(function, *arguments, **options)
        return self.receive()

    def ask(self, prompt, **options):
        """On return, the request's saves have ended."""
        (reply,) = self.call(generate, [prompt], **options)
        self.call(finish_saves)
        return reply

    def ask_cold(self, prompt, **options):
        reply = self.ask(prompt, salt=uuid.uuid4().hex, **options)
        assert reply.cached == 0
        return reply

    def log(self):
        return self._log.read_text()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                for worker in psutil.Process(self._process.pid).children(recursive=True):
                    worker.kill()
        self._process.kill()
        self._process.join()


# The rest runs in the engine's process.


def _serve(pipe, log, env, network, settings):
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(env)
    if network:
        network.enter()
    if settings.get("node_rank"):
        return _serve_headless(settings)
    from vllm import LLM

    _allow_on_this_cpu(settings)
    if settings["dtype"] == "bfloat16":
        _multiply_exactly()

    try:
        llm = LLM(**settings)
        pipe.send((False, scheduler_of(llm).block_size))
    except Exception:
        return pipe.send((True, traceback.format_exc()))
    while True:
        function, arguments, options = pipe.recv()
        try:
            pipe.send((False, function(llm, *arguments, **options)))
        except Exception:
            pipe.send((True, traceback.format_exc()))


def _serve_headless(settings):
    """As `vllm serve --headless` does on a later node."""
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    settings["kv_transfer_config"] = KVTransferConfig(**settings["kv_transfer_config"])
    config = EngineArgs(**settings).create_engine_config(headless=True)
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)


def _allow_on_this_cpu(settings):
    """Lifts vLLM's checks against two modes that are common on GPUs, and that run here too."""
    from vllm.platforms import current_platform

    if settings.get("kv_cache_dtype", "").startswith("fp8"):
        torch.cpu._is_avx512_supported = lambda: True  # cpu/setup builds those kernels for AVX2.
    if settings.get("async_scheduling"):
        adjust = current_platform.check_and_update_config

        def adjust_all_else(config):
            adjust(config)
            config.scheduler_config.async_scheduling = True

        current_platform.check_and_update_config = adjust_all_else


def _multiply_exactly():
    """torch sums a batch of one row in another order than a larger one, and bfloat16 shows it.

    A log-probability then moves by up to 0.02 with the requests that happen to run beside it.
    """
    linear = torch.nn.functional.linear

    def in_float64(inputs, weight, bias=None):
        bias = None if bias is None else bias.double()
        return linear(inputs.double(), weight.double(), bias).to(inputs.dtype)

    torch.nn.functional.linear = in_float64


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def scheduler_of(llm):
    return core_of(llm).scheduler


def sampling(new_tokens=2, **options):
    from vllm import SamplingParams

    return SamplingParams(
        max_tokens=new_tokens, temperature=0, ignore_eos=True, logprobs=5, **options
    )


def as_reply(output):
    (completion,) = output.outputs
    assert completion.finish_reason == "length", completion
    logprobs = [sorted(each.logprob for each in top.values()) for top in completion.logprobs]
    return Reply(output.num_cached_tokens, list(completion.token_ids), np.array(logprobs))


def generate(llm, prompts, salt=None, adapter=None, image=None, **options):
    """`adapter` is a name, an id and a folder."""
    from vllm.lora.request import LoRARequest

    extra = {"cache_salt": salt} if salt else {}
    if image:
        extra["multi_modal_data"] = {"image": image}
    outputs = llm.generate(
        [{"prompt_token_ids": prompt, **extra} for prompt in prompts],
        sampling(**options),
        lora_request=adapter and LoRARequest(*adapter[:2], str(adapter[2])),
        use_tqdm=False,
    )
    return [as_reply(output) for output in outputs]


def finish_saves(llm):
    llm.collective_rpc(_drain)


def _drain(worker):
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    if has_kv_transfer_group():
        outer = get_kv_transfer_group()
        for each in getattr(outer, "sub_connectors", [outer]):
            if type(each).__name__ == "UcmdConnector":
                each.unregister_kv_caches()
                each.restore_kv_caches()


def reset(llm, **options):
    assert llm.reset_prefix_cache(**options)


def counters(llm):
    """The engine's Prometheus counters, each summed over its labels."""
    totals = {}
    for metric in llm.get_metrics():
        totals[metric.name] = totals.get(metric.name, 0) + getattr(metric, "value", 0)
    return totals
