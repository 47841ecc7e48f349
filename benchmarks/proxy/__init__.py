"""Benchmarks of `ucmctl proxy`. docs/proxy.md has their figures."""
