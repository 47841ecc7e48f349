"""What each of the demo's model processes does."""

import time
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

from ucmd.ctl.demo.messages import Answer, Ready
from ucmd.ctl.demo.prompt import long_prompt
from ucmd.engine_shims.transformers import CachedModel
from ucmd.engine_shims.transformers.architecture import check_architecture
from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.checkpoints import checkpoints
from ucmd.engine_shims.transformers.probe import Probe
from ucmd.engine_shims.transformers.tensors import bytes_per_token
from ucmd.ipc.client.client import Client

_NEW_TOKENS = 16
_BLOCK_TOKENS = 16


class TokenClock:
    """A streamer that notes when each token arrives. `generate` gives it the prompt first."""

    def __init__(self) -> None:
        self._times = [time.perf_counter()]

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        """A streamer must have this method."""

    @property
    def first_token_seconds(self) -> float:
        return self._times[2] - self._times[0]


def answer(pipe: Connection, name: str, device: str, tokens: int) -> Answer:
    pipe.send(f"loading {name}")
    tokenizer, model = _load(name, device)
    context = getattr(model.config, "max_position_embeddings", None) or tokens + _NEW_TOKENS
    tokens = min(tokens, context - _NEW_TOKENS)
    prompt = torch.tensor([long_prompt(tokenizer, tokens)], device=device)
    pipe.send(Ready(_cache_bytes(name, model, tokens + _NEW_TOKENS)))
    with Client(pipe.recv(), required=True) as client:
        pipe.send("hashing the weights")
        cached = CachedModel(model, client, block_tokens=_BLOCK_TOKENS)
        pipe.send(f"answering a prompt of {tokens:,} tokens")
        clock = TokenClock()
        output = cached.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            streamer=clock,
        )
    if reason := cached.last_reuse.bypassed:
        raise ValueError(f"{name} cannot be cached: {reason}; choose another --model")
    token_ids = output[0, tokens:].tolist()
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    loaded_tokens = cached.last_reuse.loaded_tokens
    return Answer(clock.first_token_seconds, tokens, loaded_tokens, token_ids, text)


def _load(name: str, device: str) -> tuple[Any, Any]:
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device; leave out --device")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        # In float32, rounding is too small to make the two processes choose different tokens.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"cannot load {name}: {reason}; "
            "give --model a causal language model's name on the Hugging Face Hub, or its folder"
        ) from error
    return tokenizer, model.to(device)


def _cache_bytes(name: str, model: Any, tokens: int) -> int:
    try:
        check_architecture(model)
        groups = Probe(model, _BLOCK_TOKENS).groups
    except Bypass as bypass:
        raise ValueError(f"{name} cannot be cached: {bypass}; choose another --model") from None
    states = len(checkpoints(0, tokens // _BLOCK_TOKENS, _BLOCK_TOKENS)) + 2  # Those of the reply.
    return sum(
        states * sum(sample.nbytes for sample in group.samples)
        if group.recurrent
        else tokens * bytes_per_token(group.samples)
        for group in groups
    )
