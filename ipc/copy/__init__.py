"""Copies between an engine's tensors and the arena, on each kind of device."""
