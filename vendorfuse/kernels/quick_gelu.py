"""QuickGELU, x * sigmoid(1.702 x), and its gradient. A dense tensor arrives as one long row."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.activations import activate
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
        result, slope = activate(x, "quick_gelu", OUT.dtype.element_ty)
        if DY is not None:
            result = load(DY + out, mask, EVICT) * slope
        store(OUT + out, result, mask)
