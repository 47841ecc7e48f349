"""Measurements behind the design of the GPU path. docs/gpu.md has their results."""
