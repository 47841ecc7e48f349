"""Prefill offload: the time and the memory of a first token, with two layers' KV resident."""

import itertools
import statistics

import torch

from benchmarks.beyond.heap import peak_growth
from benchmarks.beyond.rig import exactness, first_token, rig
from benchmarks.report import print_table, wants_quick_run
from ucmd.engine_shims.transformers import Offload


def main() -> None:
    tokens, repeats = (48, 1) if wants_quick_run(__doc__) else (4096, 2)
    salts = map(str, itertools.count())  # So that no run finds another's blocks.
    with rig("512M") as on:
        ids, kv_bytes = on.chapter(0, tokens), on.kv_bytes(tokens)

        def plain(ids: torch.Tensor = ids) -> tuple[float, torch.Tensor]:
            return first_token(on.model, ids)

        def offloaded(ids: torch.Tensor = ids) -> tuple[float, torch.Tensor]:
            result = first_token(on.cached, ids, technique=Offload(), salt=next(salts))
            if on.cached.last_reuse != (0, len(ids), None):
                raise RuntimeError(f"expected to store every token, but got {on.cached.last_reuse}")
            return result

        for run in (plain, offloaded):
            run(ids[:512])  # Long enough for the BLAS to allocate the scratch that it keeps.
        peak = peak_growth(offloaded)
        runs = list(zip(*((plain(), offloaded()) for _ in range(repeats)), strict=True))

    times = [[seconds for seconds, _ in each] for each in runs]
    print_table(
        [f"{tokens} tokens, {kv_bytes >> 20} MiB of KV", "First token, s"],
        [
            [name, ", ".join(f"{seconds:.2f}" for seconds in each)]
            for name, each in zip(("Plain", "Offload"), times, strict=True)
        ],
    )
    theirs, ours = map(statistics.mean, times)
    print_table(
        ["Prefill offload", "Result"],
        [
            ["Peak heap, with activations / KV", f"{peak / kv_bytes:.1%}"],
            ["First token, offload / plain", f"{ours / theirs:.2f}"],
            exactness("Logit error", runs[1][0][1], runs[0][0][1]),
        ],
    )


if __name__ == "__main__":
    main()
