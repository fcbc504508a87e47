"""Linears with low-rank adapters, for many rows. At a few, an adapter is an option of `gemv`."""

from vendorfuse.lowering.ops.low_rank import op as op
