"""Benchmarks of `ucmctl proxy`. docs/performance.md has their figures."""
