"""One call of `generate` with a technique."""

from contextlib import closing
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ucmd.engine_shims.transformers.architecture import check_architecture, stable_length
from ucmd.engine_shims.transformers.beyond.decoder import Decoder
from ucmd.engine_shims.transformers.beyond.fitness import Fitness, examine
from ucmd.engine_shims.transformers.beyond.technique import Request, Technique
from ucmd.engine_shims.transformers.bypass import Bypass
from ucmd.engine_shims.transformers.identity import Identifier
from ucmd.engine_shims.transformers.probe import Probe
from ucmd.engine_shims.transformers.request import plain_prompts
from ucmd.ipc.client.client import Client

_DEFAULT_NEW_TOKENS = 20  # As in transformers.

# A probe stands for one state of one model.
_fitness: WeakKeyDictionary[Probe, Fitness] = WeakKeyDictionary()


@torch.no_grad()
def generate_with(
    technique: Technique,
    model: Any,
    client: Client,
    identifier: Identifier,
    arguments: dict[str, Any],
    task: str | None,
    salt: str | bytes | None,
) -> tuple[Any, int, int]:
    """Returns what `model.generate` would, and how many tokens were loaded and stored."""
    if not isinstance(technique, Technique):
        raise TypeError(
            f"technique must be a Blend(), Sparse(), Offload() or ReRoPE(), not {technique!r}"
        )
    try:
        request = _admit(technique, model, client, identifier, arguments, task, salt)
    except Bypass as reason:
        names = f"{type(technique).__name__} cannot serve this call of {type(model).__name__}"
        raise ValueError(f"{names}: {reason}") from None
    with closing(technique.start(request)) as run:
        output = request.decoder.model_over(run.feed).generate(**arguments)
    return output, request.loaded_tokens, request.stored_tokens


def _admit(
    technique: Technique,
    model: Any,
    client: Client,
    identifier: Identifier,
    arguments: dict[str, Any],
    task: str | None,
    salt: str | bytes | None,
) -> Request:
    check_architecture(model)
    prompts = plain_prompts(model, arguments)
    if prompts.padding != [0]:
        raise Bypass("it takes one prompt at a time, without padding")
    if prompts.copies > 1:
        raise Bypass("the call uses beam search or num_return_sequences")
    prompt_tokens = prompts.ids.shape[1]
    max_tokens = _max_tokens(model, arguments, prompt_tokens)
    if max_tokens >= (limit := stable_length(model.config)):
        raise Bypass(f"the model's RoPE depends on the length, from {limit} tokens")
    identity = identifier.identify()
    if any(group.window for group in identity.probe.groups):
        raise Bypass("the model has sliding-window or recurrent layers")
    identity.kv.store([], [], task=task)  # Refuses a bad label before the work, not after.
    decoder = Decoder(model)
    if identity.probe not in _fitness:
        _fitness[identity.probe] = examine(model, decoder)
    fitness = _fitness[identity.probe]
    if technique.rotates_keys and not fitness.rotates:
        raise Bypass("the model does not rotate every layer's keys as Llama does")
    identity = identity._replace(kv=client.open(identity.kv.namespace))  # Frees its block.
    return Request(
        config=model.config,
        decoder=decoder,
        sample=fitness.sample,
        prompt_tokens=prompt_tokens,
        max_tokens=max_tokens,
        client=client,
        exact=identity.kv.namespace,
        salt=salt,
        task=task,
        model_unchanged=partial(identity.still_describes, model),
    )


def _max_tokens(model: Any, arguments: dict[str, Any], prompt_tokens: int) -> int:
    options, _ = model._prepare_generation_config(**{"generation_config": None, **arguments})
    if options.max_new_tokens is not None:
        return prompt_tokens + int(options.max_new_tokens)
    return max(options.max_length or 0, prompt_tokens + _DEFAULT_NEW_TOKENS)
