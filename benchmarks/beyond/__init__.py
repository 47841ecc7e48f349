"""CacheBlend, sparse attention, prefill offload and ReRoPE, on SmolLM2 and real text."""
