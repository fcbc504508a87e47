"""Benchmarks. Run them from the repository root, as `python -m bench.operators`."""
