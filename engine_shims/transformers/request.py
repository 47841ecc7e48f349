"""Which calls of `generate` compute the plain keys and values of one sequence of tokens."""

from collections.abc import Mapping
from typing import Any

import torch

from ucmd.engine_shims.transformers.bypass import Bypass

# These choose among tokens or report them. Any argument that is not known may reach the layers.
_HARMLESS_ARGUMENTS = {
    "logits_processor",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
_UNSERVED_OPTIONS = ("cache_implementation", "prefill_chunk_size", "token_healing")


def plain_prompt(model: Any, arguments: Mapping[str, Any]) -> torch.Tensor:
    """The prompt, shaped [1, tokens], of `model.generate(**arguments)`. Raises Bypass."""
    options, model_inputs = model._prepare_generation_config(
        **{"generation_config": None, **arguments}
    )
    _check_options(options)
    given = {name: value for name, value in model_inputs.items() if value is not None}
    prompt = given.pop("inputs" if "inputs" in given else "input_ids", None)
    mask = given.pop("attention_mask", None)
    if unknown := sorted(given.keys() - _HARMLESS_ARGUMENTS):
        raise Bypass(f"the call sets {', '.join(unknown)}")
    if not isinstance(prompt, torch.Tensor) or prompt.ndim != 2 or prompt.is_floating_point():
        raise Bypass("the prompt is not a tensor of token ids, shaped [1, tokens]")
    if len(prompt) != 1:
        raise Bypass("the call has a batch of prompts")
    if mask is None:
        if _implies_padding(prompt, options):
            raise Bypass("the prompt has padding tokens and no attention_mask")
    elif mask.shape != prompt.shape or not (mask == 1).all():
        raise Bypass("the attention_mask has padding")
    return prompt


def _check_options(options: Any) -> None:
    mode = options.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        raise Bypass(f"the call uses {mode.replace('_', ' ')}")
    if options.num_return_sequences > 1:
        raise Bypass("the call sets num_return_sequences")
    if not options.use_cache:
        raise Bypass("use_cache is off")
    for name in _UNSERVED_OPTIONS:
        if getattr(options, name):
            raise Bypass(f"the call sets {name}")


def _implies_padding(prompt: torch.Tensor, options: Any) -> bool:
    """Given no mask, `generate` masks the padding token, unless that also ends a sequence."""
    padding, ends = options.pad_token_id, options.eos_token_id
    if padding is None or (ends is not None and (torch.as_tensor(ends) == int(padding)).any()):
        return False
    return bool((prompt == int(padding)).any())
