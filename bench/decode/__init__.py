"""Decode steps at widths that the suite lacks."""
