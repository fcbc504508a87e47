"""Triton kernels. They know nothing of torch or of targets: tilings arrive as constants."""
