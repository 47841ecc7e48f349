"""What the demo's model processes tell the command. A str is a line of progress."""

from typing import NamedTuple


class Ready(NamedTuple):
    """The model is loaded. The reply is the daemon's socket."""

    cache_bytes: int


class Answer(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    loaded_tokens: int
    token_ids: list[int]
    text: str


class Failure(NamedTuple):
    problem: str
