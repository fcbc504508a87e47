"""Quantized weights, for linears and experts. `dequant` reads their scales, and `codes` how they are packed."""
