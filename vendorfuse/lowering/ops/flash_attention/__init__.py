"""Attention of many queries under a mask or a bias, forward and backward, and the summary of that mask."""

from vendorfuse.lowering.ops.flash_attention import op as op
