"""The gate, scale and shift of an adaptive norm, which may differ from row to row."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import rounded, rounded_term, widen
from vendorfuse.kernels.common.rows import row_offsets
from vendorfuse.kernels.norm.steps import AT_MOD_GAIN, AT_MOD_PRODUCT


@triton.jit
def load_rows(VALUES, outer, inner, row, inner_rows, cols, mask, ALIGN: tl.constexpr):
    """Not yet widened. The rows of a sample share theirs if `inner` is 0, and find them in the cache."""
    if VALUES is None:
        values = 0.0
    else:
        values = tl.load(VALUES + row_offsets(row, inner_rows, outer, inner, ALIGN) + cols, mask, other=0.0)
    return values


@triton.jit
def modulate(y, SCALE, scale, SHIFT, shift, OFFSET: tl.constexpr, ROUNDS: tl.constexpr):
    """y * (scale + OFFSET) + shift, where those were loaded from SCALE and SHIFT."""
    if SCALE is not None:
        y *= rounded(widen(scale) + OFFSET if OFFSET != 0 else widen(scale), ROUNDS, AT_MOD_GAIN)
    if SHIFT is not None:
        y = rounded_term(y, ROUNDS, AT_MOD_PRODUCT) + widen(shift)
    return y
