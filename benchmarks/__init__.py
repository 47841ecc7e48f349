"""Benchmarks beyond `ucmctl bench`. docs/performance.md gives their method."""
