"""Linears of many rows with an epilogue. `hopper` and `cdna` launch the Gluon GEMMs."""

from vendorfuse.lowering.ops.linear import accumulate as accumulate
from vendorfuse.lowering.ops.linear import op as op
