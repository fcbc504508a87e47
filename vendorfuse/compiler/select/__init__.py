"""Which matches are lowered: those that are legal, do not overlap, and are expected to be faster."""
