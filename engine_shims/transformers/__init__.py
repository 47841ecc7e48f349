"""Prefix caching for Hugging Face transformers. The names here are its public interface."""

import ucmd.engine_shims.transformers.contract  # noqa: F401  Before any import that it explains.
from ucmd.engine_shims.transformers.beyond.blend import Blend
from ucmd.engine_shims.transformers.beyond.offload import Offload
from ucmd.engine_shims.transformers.beyond.rerope import ReRoPE
from ucmd.engine_shims.transformers.beyond.selectors import Selector
from ucmd.engine_shims.transformers.beyond.sparse import Sparse
from ucmd.engine_shims.transformers.cached_model import CachedModel, Reuse

__all__ = ["Blend", "CachedModel", "Offload", "ReRoPE", "Reuse", "Selector", "Sparse"]
