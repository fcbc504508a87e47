"""The row norms: RMSNorm and, as its options, LayerNorm, normalizing, and what stands around them."""

from vendorfuse.lowering.ops.norm import op as op
