"""Attention of a few new tokens to a cache, and the summary of its mask."""

from vendorfuse.lowering.ops.attention import op as op
