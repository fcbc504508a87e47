"""Attention of a few new tokens to a cache, the summary of its mask, and a cheaper call of torch's own."""

from vendorfuse.lowering.ops.attention import op as op
from vendorfuse.lowering.ops.attention import sdpa as sdpa
