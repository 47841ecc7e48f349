"""The model, its daemon, its text, and how its predictions are read."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

from ucmd import Client
from ucmd.ctl.private_daemon import private_daemon
from ucmd.engine_shims.transformers import CachedModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4
# Chapters of the Python language reference, which every Python has for `help()`.
CHAPTERS = ("specialnames", "compound", "types", "formatstrings", "debugger", "string-methods")


class Rig(NamedTuple):
    model: Any
    cached: CachedModel
    tokenizer: Any

    def encode(self, text: str) -> torch.Tensor:
        return torch.tensor(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def chapter(self, number: int, tokens: int) -> torch.Tensor:
        ids = self.encode(topics[CHAPTERS[number]])[:tokens]
        if len(ids) < tokens:
            raise RuntimeError(f"the chapter {CHAPTERS[number]} has under {tokens} tokens")
        return ids

    def kv_bytes(self, tokens: int) -> int:
        config = self.model.config
        values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return tokens * values * self.model.dtype.itemsize


@contextlib.contextmanager
def rig(dram: str) -> Iterator[Rig]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with private_daemon("--dram", dram) as socket, Client(socket, required=True) as client:
        with torch.no_grad():
            yield Rig(model, CachedModel(model, client), tokenizer)
        if client.faults:
            raise RuntimeError(f"the daemon fell short, so the figures are void: {client.faults}")


def generate(model: Any, ids: torch.Tensor, new_tokens: int, **options: Any) -> Any:
    mask = torch.ones_like(ids)[None]
    return model.generate(
        ids[None], attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, **options
    )


def first_token(model: Any, ids: torch.Tensor, **options: Any) -> tuple[float, torch.Tensor]:
    """The seconds of a whole `generate` call for one token, and its logits."""
    start = time.perf_counter()
    output = generate(model, ids, 1, return_dict_in_generate=True, output_logits=True, **options)
    return time.perf_counter() - start, output.logits[0][0]


def follow(
    model: Any,
    ids: torch.Tensor,
    reply: torch.Tensor,
    see: Callable[[int, torch.Tensor], None],
    **options: Any,
) -> None:
    """Makes `generate` write `reply`, and shows `see` each step's own log-probabilities."""

    # At each step `generate` inspects `__call__`. For a function, that leaves 100 kB of garbage.
    class Force:
        def __call__(self, sequence: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            step = sequence.shape[1] - len(ids)
            see(step, scores[0].log_softmax(0))
            return torch.full_like(scores, -torch.inf).index_fill_(1, reply[step], 0)

    generate(model, ids, len(reply), logits_processor=[Force()], eos_token_id=None, **options)


def plain_predictions(model: Any, ids: torch.Tensor, reply: torch.Tensor) -> torch.Tensor:
    """What `follow` would see of the model on its own, from one pass."""
    sequence = torch.cat([ids, reply[:-1]])[None]
    return model(sequence, logits_to_keep=len(reply), use_cache=False).logits[0].log_softmax(1)


def plain_losses(model: Any, ids: torch.Tensor, reply: torch.Tensor) -> list[float]:
    return (-plain_predictions(model, ids, reply).gather(1, reply[:, None])).flatten().tolist()


def perplexity(losses: list[float]) -> float:
    return float(torch.tensor(losses).mean().exp())


def exactness(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> list[str]:
    error = float((ours - theirs).abs().max())
    if not error <= TOLERANCE:
        raise AssertionError(f"{name}: {error:.1e}, which is over {TOLERANCE}")
    return [name, f"{error:.1e}"]
