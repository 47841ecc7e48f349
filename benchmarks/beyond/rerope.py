"""ReRoPE: the perplexity of one passage, read at 1.5 times the training length and inside it."""

from benchmarks.beyond.rig import (
    exactness,
    first_token,
    follow,
    perplexity,
    plain_losses,
    rig,
)
from benchmarks.report import print_table, wants_quick_run
from ucmd.engine_shims.transformers import ReRoPE


def main() -> None:
    quick = wants_quick_run(__doc__)
    with rig("1G") as on:
        length, scored = (64, 4) if quick else (on.model.config.max_position_embeddings, 192)
        rerope = ReRoPE(training_length=length)
        ids, passage = on.chapter(0, length * 3 // 2).tensor_split([-scored])
        short = ids[: length // 8]
        check = exactness(
            "Logit error, within the window",
            first_token(on.cached, short, technique=rerope, salt="apart")[1],
            first_token(on.model, short)[1],
        )
        first_token(on.cached, ids, technique=rerope)  # Stores the context.
        losses = []
        follow(
            on.cached,
            ids,
            passage,
            lambda n, p: losses.append(-float(p[passage[n]])),
            technique=rerope,
        )
        loaded = on.cached.last_reuse.loaded_tokens
        inside = perplexity(plain_losses(on.model, ids[scored - length :], passage))
        plain, ours = perplexity(plain_losses(on.model, ids, passage)), perplexity(losses)

    total = len(ids) + scored
    print_table(
        [f"The last {scored} tokens", "Context, tokens", "Perplexity"],
        [
            ["Plain RoPE, with the text's start cut off", str(length), f"{inside:.3f}"],
            ["Plain RoPE", str(total), f"{plain:.3f}"],
            [f"ReRoPE, with {loaded} tokens loaded", str(total), f"{ours:.3f}"],
        ],
    )
    print_table(["ReRoPE", "Result"], [check])


if __name__ == "__main__":
    main()
