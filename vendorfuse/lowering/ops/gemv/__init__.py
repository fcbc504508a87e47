"""Linears of a few rows, as in decoding, with the norm before them and the activation or the add after."""

from vendorfuse.lowering.ops.gemv import op as op
