"""CacheBlend: six cached passages in a new order, and then a request that goes back to one."""

import statistics

import torch

from benchmarks.beyond.rig import (
    CHAPTERS,
    Rig,
    exactness,
    first_token,
    follow,
    plain_predictions,
    rig,
)
from benchmarks.report import print_table, wants_quick_run
from ucmd.engine_shims.transformers import Blend

ORDERS = ((3, 0, 5, 1, 4, 2), (5, 2, 1, 4, 0, 3))
SUFFIX_TOKENS = 16


def divergence(on: Rig, ids: torch.Tensor, reply: torch.Tensor, full: torch.Tensor, blend: Blend):
    """The mean over the reply of KL(full prefill || blend), in nats."""
    steps = []

    def see(step: int, ours: torch.Tensor) -> None:
        steps.append(float((full[step].exp() * (full[step] - ours)).sum()))

    follow(on.cached, ids, reply, see, technique=blend)
    return statistics.mean(steps)


def main() -> None:
    quick = wants_quick_run(__doc__)
    size, reply_tokens, orders = (16, 2, ORDERS[:1]) if quick else (512, 48, ORDERS)
    lengths = [size] * len(CHAPTERS)
    blend, unrepaired, whole = (Blend(lengths), Blend(lengths, 0), Blend(lengths, 1))
    with rig("512M") as on:
        texts = [on.chapter(n, size + SUFFIX_TOKENS + reply_tokens) for n in range(len(CHAPTERS))]
        stored = torch.cat([text[:size] for text in texts])
        cold_seconds, _ = first_token(on.cached, stored, technique=blend)
        rows = []
        for order in orders:
            # The request takes up the third passage where it broke off.
            suffix, reply = texts[order[2]][size:].split([SUFFIX_TOKENS, reply_tokens])
            ids = torch.cat([*(texts[number][:size] for number in order), suffix])
            full_seconds, logits = first_token(on.model, ids)
            seconds, _ = first_token(on.cached, ids, technique=blend)
            if on.cached.last_reuse.loaded_tokens != sum(lengths):
                raise RuntimeError(f"expected to load every chunk, but got {on.cached.last_reuse}")
            full = plain_predictions(on.model, ids, reply)
            divergences = [divergence(on, ids, reply, full, each) for each in (blend, unrepaired)]
            rows.append((full_seconds, seconds, *divergences))
        _, recomputed = first_token(on.cached, ids, technique=whole)

    print_table(
        ["Order", "Full prefill, s", "Blend, s", "KL, blend", "KL, no recomputation"],
        [[str(order), *(f"{x:.3f}" for x in row)] for order, row in zip(orders, rows, strict=True)],
    )
    full_seconds, seconds, ours, theirs = map(statistics.mean, zip(*rows, strict=True))
    print_table(
        ["CacheBlend", "Result"],
        [
            ["First token, full / blend", f"{full_seconds / seconds:.2f}"],
            ["KL, blend / no recomputation", f"{ours / theirs:.2f}"],
            exactness("Logit error, all recomputed", recomputed, logits),
            ["First token, nothing cached / full", f"{cold_seconds / full_seconds:.2f}"],
        ],
    )


if __name__ == "__main__":
    main()
