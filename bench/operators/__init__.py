"""Single operators, against eager, Inductor, Liger and FlagGems."""
