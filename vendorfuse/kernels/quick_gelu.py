"""QuickGELU, x * sigmoid(1.702 x), and its gradient. A dense tensor arrives as one long row."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.activations import reciprocal
from vendorfuse.kernels.common.rows import (
    aligned,
    load,
    row_offsets,
    store,
    tile_columns,
    tile_of,
    tile_rows,
    tiles_per_program,
)

SLOPE = tl.constexpr(1.702)
SLOPE_IN_BASE_2 = tl.constexpr(1.702 * 1.4426950408889634)


@triton.jit(do_not_specialize=["rows"])
def quick_gelu(
    X, DY, OUT,
    rows, width, inner_rows,
    x_outer, x_inner, x_step, out_outer, out_inner, out_step,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """OUT = quick_gelu(X) or, given DY (laid out like OUT), the gradient of X. OUT may be X."""
    width = aligned(width, ALIGN)
    row_tiles = tl.cast(tl.cdiv(rows, ROWS), tl.int32)
    for turn in range(tiles_per_program(row_tiles * tl.cdiv(width, BLOCK), PERSISTENT)):
        row = tile_rows(tile_of(turn) % row_tiles, ROWS)
        cols = tile_columns((tile_of(turn) // row_tiles).to(tl.int64) * BLOCK, BLOCK)
        mask = (row < rows) & (cols < width)
        out = row_offsets(row, inner_rows, out_outer, out_inner, ALIGN) + cols * out_step

        x = load(X + row_offsets(row, inner_rows, x_outer, x_inner, ALIGN) + cols * x_step, mask, EVICT)
        # Unlike 0.5 + 0.5 tanh, this keeps its relative accuracy in the negative tail.
        denominator = 1 + tl.exp2(x * -SLOPE_IN_BASE_2)
        if DY is None:
            result = x * reciprocal(denominator, OUT.dtype.element_ty)
        else:
            gate = 1 / denominator
            result = load(DY + out, mask, EVICT) * (gate + gate * (1 - gate) * x * SLOPE)
        store(OUT + out, result, mask)
