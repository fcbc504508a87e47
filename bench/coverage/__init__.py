"""How many of transformers' architectures have their norms and their attention lowered."""
