"""Prefix caching for Hugging Face transformers. The names here are its public interface."""

from ucmd.engine_shims.transformers.cached_model import CachedModel, Reuse

__all__ = ["CachedModel", "Reuse"]
