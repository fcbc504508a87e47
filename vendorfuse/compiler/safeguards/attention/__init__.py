"""Inductor's rewrite of written-out attention to `scaled_dot_product_attention`, where it keeps the result."""

from vendorfuse.compiler.safeguards.attention.review import review

__all__ = ["review"]
