"""Measuring on the user's card: `autotune` times an op against its baseline, and `cache` keeps the result.

`chain` times a decode step's ops, and `ranks` gives all ranks of a job one result.
"""
