"""Benchmarks of the vLLM connector. `make bench-vllm` runs them."""
