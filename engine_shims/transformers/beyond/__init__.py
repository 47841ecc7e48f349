"""Techniques that do more with cached KV than reuse a prefix. docs/beyond.md describes them."""
