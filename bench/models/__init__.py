"""Whole models, against eager and Inductor."""
