"""Prefix caching for Hugging Face transformers. The names here are its public interface."""

import ucmd.engine_shims.transformers.contract  # noqa: F401  Before any import that it explains.
from ucmd.engine_shims.transformers.cached_model import CachedModel, Reuse

__all__ = ["CachedModel", "Reuse"]
