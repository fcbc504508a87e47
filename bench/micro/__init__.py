"""Measurements of one design choice each."""
