"""Measuring a model under eager, Inductor and vendorfuse. `trial` runs the steps, and the rest are one step each."""
