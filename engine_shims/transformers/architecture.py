"""Which models keep a cache that follows from the tokens up to its end."""

import math
from typing import Any

import torch
from transformers import DynamicCache

from ucmd.engine_shims.transformers.bypass import Bypass

_RECURRENT_LAYERS = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_LAYERS = {"DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer", *_RECURRENT_LAYERS}


def check_architecture(model: Any) -> None:
    """Raises Bypass unless this is a causal text decoder whose kinds of layer are all known."""
    config = model.config
    if config.is_encoder_decoder:
        raise Bypass("the model is an encoder-decoder")
    if config.get_text_config() is not config:
        raise Bypass("the model is multimodal")
    if not getattr(config, "is_causal", True) or getattr(
        config, "use_bidirectional_attention", False
    ):
        raise Bypass("the model's attention is not causal")
    kinds = {type(layer).__name__ for layer in DynamicCache(config=config).layers}
    if unknown := sorted(kinds - _LAYERS):
        raise Bypass(f"the model has sparse, compressed or unknown layers ({', '.join(unknown)})")
    hidden_state = getattr(model, "_is_stateful", False) and not kinds & _RECURRENT_LAYERS
    if hidden_state or not model._supports_default_dynamic_cache():
        raise Bypass("the model keeps a state of its own, outside a DynamicCache")
    _check_adapters(model)
    _check_modules(model)


def stable_length(config: Any) -> float:
    """The length from which RoPE's frequencies, and so every key, depend on the length."""
    parameters = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    lengths = [math.inf]
    for rope in per_layer_type or [parameters]:
        kind = rope.get("rope_type", "default")
        if kind == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif "dynamic" in kind:
            lengths.append(config.max_position_embeddings)
    return min(lengths)


def _check_adapters(model: Any) -> None:
    # Other kinds add virtual tokens, or switch on according to tokens that come later.
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            raise Bypass(
                f"the model has an adapter other than plain LoRA ({type(adapter).__name__})"
            )


def _check_modules(model: Any) -> None:
    head = model.get_output_embeddings()
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        raise Bypass("a global forward hook is registered")
    for name, module in model.named_modules():
        if module.training:
            raise Bypass("the model is in training mode; call model.eval()")
        if module is not head and _is_intercepted(module, outermost=module is model):
            raise Bypass(f"{name or 'the model'} has a forward hook or a replaced forward")


def _is_intercepted(module: torch.nn.Module, outermost: bool) -> bool:
    """No fingerprint can tell what a caller's function does to the activations."""
    if "forward" in vars(module) and "_hf_hook" not in vars(module):  # accelerate only moves them.
        return True
    hooks = [*module._forward_pre_hooks.values()]
    if not outermost:
        hooks += module._forward_hooks.values()
    # transformers leaves hooks of its own behind, which record hidden states.
    return any(
        not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
    )
