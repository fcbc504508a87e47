"""Measure a model under eager, Inductor and vendorfuse. `models` loads it, and `trial` measures it."""
