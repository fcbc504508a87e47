"""`rope_forward` for two tensors, such as the heads of a text and of an image, written into their concatenation."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rows import aligned, tile_of, tiles_per_program
from vendorfuse.kernels.rope import forward_tile


@triton.jit(do_not_specialize=["rows", "middle_rows", "rows2", "middle_rows2"])
def rope_cat(
    X, W, rows, middle_rows, inner_rows, x_outer, x_middle, x_inner, x_step,
    X2, W2, rows2, middle_rows2, inner_rows2, x2_outer, x2_middle, x2_inner, x2_step,
    COS, SIN, Y, eps, table_outer, table_middle, table_inner, y_outer, y_middle, y_inner, y_step, table_start, y_start,
    WIDTH: tl.constexpr, HALF: tl.constexpr, SECOND: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr, UNSIGNED: tl.constexpr, INTERLEAVED: tl.constexpr, REPEATS: tl.constexpr,
):  # fmt: skip
    """The tiles of X2 follow those of X. Its parts of the tables and of Y begin at the two starts."""
    tiles = tl.cdiv(rows, ROWS)
    for turn in range(tiles_per_program(tiles + tl.cdiv(rows2, ROWS), PERSISTENT)):
        tile = tile_of(turn)
        if tile < tiles:
            forward_tile(
                tile, X, W, COS, SIN, Y,
                rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner,
                table_outer, table_middle, table_inner, y_outer, y_middle, y_inner, x_step, y_step,
                WIDTH, HALF, SECOND, OFFSET, ROUNDS, ALIGN, ROWS, BLOCK, REST_BLOCK, BROADCAST_WEIGHT, UNSIGNED,
                INTERLEAVED, REPEATS,
            )  # fmt: skip
        else:
            start = aligned(table_start, ALIGN)
            forward_tile(
                tile - tiles, X2, W2, COS if COS is None else COS + start, SIN if SIN is None else SIN + start,
                Y + aligned(y_start, ALIGN), rows2, eps, middle_rows2, inner_rows2, x2_outer, x2_middle, x2_inner,
                table_outer, table_middle, table_inner, y_outer, y_middle, y_inner, x2_step, y_step,
                WIDTH, HALF, SECOND, OFFSET, ROUNDS, ALIGN, ROWS, BLOCK, REST_BLOCK, BROADCAST_WEIGHT, UNSIGNED,
                INTERLEAVED, REPEATS,
            )  # fmt: skip
