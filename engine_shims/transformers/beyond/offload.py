"""Prefill offload: serves a prompt whose KV exceeds a memory budget, exactly."""

from dataclasses import dataclass

from ucmd.engine_shims.transformers.beyond.recovery import Recovering
from ucmd.engine_shims.transformers.beyond.streaming import STREAMING_BUFFERS, Streaming
from ucmd.engine_shims.transformers.beyond.technique import Request, Run, Technique
from ucmd.ipc.text import format_size, parse_size


@dataclass(frozen=True)
class Offload(Technique):
    """Keeps at most `budget` of KV in the engine's memory: a number of bytes, or a size like "2G".

    By default it keeps the least that it can, which is two layers.
    """

    budget: int | str | None = None

    def __post_init__(self) -> None:
        if self.budget is not None:
            parse_size(str(self.budget))

    def start(self, request: Request) -> Run:
        room, layers = request.whole_blocks(request.max_tokens), len(request.decoder.layers)
        layer_bytes = room * request.sample.nbytes
        tails = layers * request.block * request.sample.nbytes
        least = min(STREAMING_BUFFERS * layer_bytes + tails, layers * layer_bytes)
        budget = least if self.budget is None else parse_size(str(self.budget))
        if budget < least:
            raise ValueError(
                f"a budget of {format_size(budget)} is too small for {request.max_tokens} tokens "
                f"of prompt and reply, which need {least} bytes ({format_size(least)})"
            )
        kept = layers if budget >= layers * layer_bytes else (budget - least) // layer_bytes
        return Recovering(request, lambda offloaded: Streaming(request, offloaded, room, kept))
