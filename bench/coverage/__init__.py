"""How many of transformers' architectures have their patterns found."""
