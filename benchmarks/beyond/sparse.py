"""Sparse attention: the memory, the perplexity and the recall of each selector, at a 25% budget."""

import random
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.beyond import heap
from benchmarks.beyond.rig import (
    Rig,
    exactness,
    follow,
    generate,
    perplexity,
    plain_losses,
    rig,
)
from benchmarks.report import print_table, wants_quick_run
from ucmd.engine_shims.transformers import Offload, Selector, Sparse

SELECTORS = ("esa", "gsa", "kvstar")
ROOMS = ("garden", "library", "kitchen", "harbour", "museum", "cellar", "station", "tower")
DIGITS = 6  # Each is a token. The first comes from the prefill, which is exact for all.


class Latest(Selector):
    """The control: it keeps only the first block and the latest ones, on the same budget."""

    def __init__(self) -> None:
        self._blocks = 0

    def summarise(self, keys: torch.Tensor) -> torch.Tensor:
        first, self._blocks = self._blocks, self._blocks + keys.shape[1]
        return torch.arange(first, self._blocks).expand(len(keys), -1)

    def score(self, queries: torch.Tensor, summaries: torch.Tensor) -> torch.Tensor:
        return (summaries / self._blocks)[:, None].expand(-1, queries.shape[1], -1)


class Reading(NamedTuple):
    losses: list[float]
    resident: float  # The most at any step, as a share of the KV at that step.
    step_seconds: float


def read(on: Rig, ids: torch.Tensor, reply: torch.Tensor, sparse: Sparse) -> Reading:
    losses, shares, times, before = [], [], [], heap.at_rest()

    def see(step: int, predictions: torch.Tensor) -> None:
        losses.append(-float(predictions[reply[step]]))
        shares.append((heap.in_use() - before) / on.kv_bytes(len(ids) + step))
        times.append(time.perf_counter())

    follow(on.cached, ids, reply, see, technique=sparse)
    return Reading(losses, max(shares), (times[-1] - times[0]) / (len(times) - 1))


def planted(on: Rig, tokens: int, facts: int) -> list[tuple[torch.Tensor, str]]:
    """Questions, and their answers, on one text with facts spread evenly through it."""
    numbers = random.Random(0)
    codes = {room: "".join(numbers.choices("123456789", k=DIGITS)) for room in ROOMS[:facts]}
    first, *passages = on.chapter(2, tokens).tensor_split(facts + 1)
    parts = [first]
    for (room, code), passage in zip(codes.items(), passages, strict=True):
        parts += on.encode(f"\n\nThe secret code of the {room} is {code}.\n\n"), passage
    ask = "\n\nWhat is the secret code of the {0}? The secret code of the {0} is "
    return [
        (torch.cat([*parts, on.encode(ask.format(room))]), code) for room, code in codes.items()
    ]


def found(on: Rig, questions: list[tuple[torch.Tensor, str]], sparse: Sparse | Offload) -> int:
    return sum(
        on.tokenizer.decode(generate(on.cached, ids, DIGITS, technique=sparse)[0, len(ids) :])
        == code
        for ids, code in questions
    )


def limit(on: Rig, ids: torch.Tensor, new_tokens: int) -> list[str]:
    options = {"return_dict_in_generate": True, "output_logits": True}
    ours = generate(on.cached, ids, new_tokens, technique=Sparse(budget=1), salt="cold", **options)
    theirs = generate(on.model, ids, new_tokens, **options)
    return exactness(
        "Logit error, every block kept", torch.cat(ours.logits), torch.cat(theirs.logits)
    )


def main() -> None:
    quick = wants_quick_run(__doc__)
    tokens, reply_tokens, chapters, facts = (80, 2, 1, 1) if quick else (4096, 128, 2, len(ROOMS))
    with rig("1500M") as on:
        checks = [limit(on, on.chapter(0, tokens // 4), min(reply_tokens, 24))]
        texts = [on.chapter(n, tokens + reply_tokens).split(tokens) for n in range(chapters)]
        full = perplexity([loss for text in texts for loss in plain_losses(on.model, *text)])
        questions = planted(on, tokens, facts)
        rows = [["Full attention", "", f"{full:.3f}", str(found(on, questions, Offload())), ""]]
        for selector in (Latest, *SELECTORS):
            sparse = Sparse(selector)
            recalled = found(on, questions, sparse)
            readings = [read(on, *text, sparse) for text in texts]
            resident = max(reading.resident for reading in readings)
            ours = perplexity([loss for reading in readings for loss in reading.losses])
            step = statistics.mean(reading.step_seconds for reading in readings)
            name = "First and latest" if selector is Latest else selector
            rows.append(
                [name, f"{resident:.1%}", f"{ours:.3f}", str(recalled), f"{step * 1e3:.0f}"]
            )
    print_table(
        [f"{tokens} tokens", "Heap / KV", "Perplexity", f"Facts of {facts}", "Step, ms"], rows
    )
    print_table(["Sparse attention", "Result"], checks)


if __name__ == "__main__":
    main()
