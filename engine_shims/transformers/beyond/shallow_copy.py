"""Copies of a model that share its weights, so that its parts can be replaced for one request."""

import copy
from typing import Any

import torch


def shallow(module: torch.nn.Module, **children: torch.nn.Module) -> Any:
    """The module, with these children replaced. Pre-hooks added to it stay off the original."""
    twin = copy.copy(module)
    vars(twin).pop("forward", None)  # accelerate's is bound to the original.
    vars(twin).pop("generate", None)  # So is a CachedModel's.
    twin._modules = {**module._modules, **children}
    twin._forward_pre_hooks = module._forward_pre_hooks.copy()
    twin._forward_pre_hooks_with_kwargs = module._forward_pre_hooks_with_kwargs.copy()
    return twin


def with_attention(model: Any, implementation: str) -> Any:
    """The model, with another of transformers' attention implementations."""
    config = copy.copy(model.config)
    config._attn_implementation = implementation

    def visit(module: torch.nn.Module) -> Any:
        children = {name: visit(child) for name, child in module.named_children()}
        changed = {name: new for name, new in children.items() if new is not module._modules[name]}
        if vars(module).get("config") is not model.config:
            return shallow(module, **changed) if changed else module
        twin = shallow(module, **changed)
        twin.config = config
        return twin

    return visit(model)
