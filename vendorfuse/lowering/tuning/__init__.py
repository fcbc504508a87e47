"""Measuring on the user's card: `autotune` times an op against its baseline, and `cache` keeps the result."""
