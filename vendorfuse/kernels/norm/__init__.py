"""The row norms, with what can stand before and after them."""
