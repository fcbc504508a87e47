"""A per-head RMSNorm and the rotary embedding after it, forward and backward.

A head is held in three pieces: the two halves that turn into each other, and the rest, which may be
empty. So nothing moves between threads. With n the normalised head,
    y1 = n1 * cos1 - n2 * sin1,   y2 = n2 * cos2 + n1 * sin2,
where the tables' second halves start SECOND columns after their first: 0 if the halves share them.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import rounded, rounded_term
from vendorfuse.kernels.common.rows import (
    aligned,
    load,
    masked,
    store,
    tile_columns,
    tile_of,
    tile_rows,
    tiles_per_program,
)
from vendorfuse.kernels.norm.backward import load_gain
from vendorfuse.kernels.norm.steps import AT_RESULT, AT_ROTATED, AT_SQUARE, inverse_rms, load_columns, normalise


@triton.jit
def _in_32_bits(count, UNSIGNED: tl.constexpr):
    """The type in which `_offsets` divides. Unsigned is quicker, but Ascend has no such division."""
    return tl.cast(count, tl.uint32) if UNSIGNED else tl.cast(count, tl.int32)


@triton.jit
def _offsets(row, middle_rows, inner_rows, outer, middle, inner, ALIGN: tl.constexpr):
    """Where rows start in a tensor seen as [outer, middle_rows, inner_rows, width].

    There are fewer than 2^31 rows. Divided in 64 bits, they would take more instructions than the rest.
    """
    row, inner_rows = row.to(middle_rows.dtype), tl.cast(inner_rows, middle_rows.dtype)
    plane = row // inner_rows
    offsets = (plane // middle_rows).to(tl.int64) * aligned(outer, ALIGN)
    offsets += (plane % middle_rows).to(tl.int64) * aligned(middle, ALIGN)
    return offsets + (row % inner_rows).to(tl.int64) * aligned(inner, ALIGN)


@triton.jit
def _load_halves(pointers, mask, SECOND: tl.constexpr):
    first = load(pointers, mask)
    return first, load(pointers + SECOND, mask) if SECOND else first


@triton.jit
def _normalised(x, scale, W, w, OFFSET: tl.constexpr, ROUNDS: tl.constexpr):
    return rounded(normalise(x, scale, W, w, OFFSET, ROUNDS), ROUNDS, AT_RESULT)


@triton.jit(do_not_specialize=["rows", "middle_rows"])
def rope_forward(
    X, W, COS, SIN, Y,
    rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, table_outer, table_middle, table_inner,
    WIDTH: tl.constexpr, HALF: tl.constexpr, SECOND: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr, UNSIGNED: tl.constexpr,
):  # fmt: skip
    middle_rows = _in_32_bits(middle_rows, UNSIGNED)
    for turn in range(tiles_per_program(tl.cdiv(rows, ROWS), PERSISTENT)):
        row = tile_rows(tile_of(turn), ROWS)
        cols = tile_columns(0, BLOCK)
        mask = (row < rows) & (cols < HALF)
        x_rows = X + _offsets(row, middle_rows, inner_rows, x_outer, x_middle, x_inner, ALIGN)
        table = _offsets(row, middle_rows, inner_rows, table_outer, table_middle, table_inner, ALIGN) + cols
        x1, x2 = _load_halves(x_rows + cols, mask, HALF)
        column_mask = mask if BROADCAST_WEIGHT else cols < HALF
        w1, w2 = load_columns(W, cols, column_mask), load_columns(W, cols + HALF, column_mask)
        cos1, cos2 = _load_halves(COS + table, mask, SECOND)
        sin1, sin2 = _load_halves(SIN + table, mask, SECOND)

        total = tl.sum(masked(rounded(x1 * x1, ROUNDS, AT_SQUARE) + rounded(x2 * x2, ROUNDS, AT_SQUARE), mask), 1)
        if REST_BLOCK:
            rest = tile_columns(2 * HALF, REST_BLOCK)
            rest_mask = (row < rows) & (rest < WIDTH)
            x3 = masked(load(x_rows + rest, rest_mask), rest_mask)
            total += tl.sum(rounded(x3 * x3, ROUNDS, AT_SQUARE), 1)
        scale = inverse_rms(total[:, None] / WIDTH, eps, ROUNDS)

        n1 = _normalised(x1, scale, W, w1, OFFSET, ROUNDS)
        n2 = _normalised(x2, scale, W, w2, OFFSET, ROUNDS)
        y_rows = Y + row * WIDTH
        y1 = rounded_term(n1 * cos1, ROUNDS, AT_ROTATED) - rounded_term(n2 * sin1, ROUNDS, AT_ROTATED)
        y2 = rounded_term(n2 * cos2, ROUNDS, AT_ROTATED) + rounded_term(n1 * sin2, ROUNDS, AT_ROTATED)
        store(y_rows + cols, y1, mask)
        store(y_rows + cols + HALF, y2, mask)
        if REST_BLOCK:
            w3 = load_columns(W, rest, rest_mask if BROADCAST_WEIGHT else rest < WIDTH)
            n3 = _normalised(x3, scale, W, w3, OFFSET, ROUNDS)
            store(y_rows + rest, n3, rest_mask)


@triton.jit(do_not_specialize=["rows", "middle_rows"])
def rope_backward(
    X, W, COS, SIN, DY, DX, DW,
    rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, dy_outer, dy_middle, dy_inner,
    table_outer, table_middle, table_inner,
    WIDTH: tl.constexpr, HALF: tl.constexpr, SECOND: tl.constexpr, OFFSET: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, STAGES: tl.constexpr,
    PERSISTENT: tl.constexpr, UNSIGNED: tl.constexpr,
):  # fmt: skip
    """Turn dy back, then do as `rms_norm_backward`. Heads are short, so their scale is computed again."""
    middle_rows = _in_32_bits(middle_rows, UNSIGNED)
    cols = tile_columns(0, BLOCK)
    gain1 = load_gain(W, cols, cols < HALF, OFFSET)
    gain2 = load_gain(W, cols + HALF, cols < HALF, OFFSET)
    dw1 = tl.zeros([ROWS, BLOCK], tl.float32)
    dw2 = tl.zeros([ROWS, BLOCK], tl.float32)
    if REST_BLOCK:
        rest = tile_columns(2 * HALF, REST_BLOCK)
        gain3 = masked(load_gain(W, rest, rest < WIDTH, OFFSET), rest < WIDTH)
        dw3 = tl.zeros([ROWS, REST_BLOCK], tl.float32)

    first = tl.program_id(0)
    end = tl.cdiv(rows, ROWS) if PERSISTENT else first + 1  # a loop of one turn compiles to none
    for tile in tl.range(first, end, tl.num_programs(0) if PERSISTENT else 1, num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        mask = (row < rows) & (cols < HALF)
        x_rows = X + _offsets(row, middle_rows, inner_rows, x_outer, x_middle, x_inner, ALIGN)
        dy_rows = DY + _offsets(row, middle_rows, inner_rows, dy_outer, dy_middle, dy_inner, ALIGN)
        table = _offsets(row, middle_rows, inner_rows, table_outer, table_middle, table_inner, ALIGN) + cols
        x1, x2 = _load_halves(x_rows + cols, mask, HALF)
        dy1, dy2 = _load_halves(dy_rows + cols, mask, HALF)
        cos1, cos2 = _load_halves(COS + table, mask, SECOND)
        sin1, sin2 = _load_halves(SIN + table, mask, SECOND)
        du1 = dy1 * cos1 + dy2 * sin2
        du2 = dy2 * cos2 - dy1 * sin1

        total = tl.sum(masked(x1 * x1 + x2 * x2, mask), 1)
        dot = tl.sum(masked(du1 * gain1 * x1 + du2 * gain2 * x2, mask), 1)
        if REST_BLOCK:
            rest_mask = (row < rows) & (rest < WIDTH)
            x3 = masked(load(x_rows + rest, rest_mask), rest_mask)
            du3 = masked(load(dy_rows + rest, rest_mask), rest_mask)
            total += tl.sum(x3 * x3, 1)
            dot += tl.sum(du3 * gain3 * x3, 1)
        scale = masked(tl.rsqrt(total[:, None] / WIDTH + tl.cast(eps, tl.float32)), row < rows)
        pull = dot[:, None] * scale / WIDTH * scale

        dx_rows = DX + row * WIDTH
        store(dx_rows + cols, (du1 * gain1 - x1 * pull) * scale, mask)
        store(dx_rows + cols + HALF, (du2 * gain2 - x2 * pull) * scale, mask)
        dw1 += masked(du1 * x1 * scale, mask)
        dw2 += masked(du2 * x2 * scale, mask)
        if REST_BLOCK:
            store(dx_rows + rest, (du3 * gain3 - x3 * pull) * scale, rest_mask)
            dw3 += du3 * x3 * scale

    if DW is not None:
        share = DW + tl.program_id(0) * WIDTH
        store(share + cols, tl.sum(dw1, 0)[None, :], cols < HALF)
        store(share + cols + HALF, tl.sum(dw2, 0)[None, :], cols < HALF)
        if REST_BLOCK:
            store(share + rest, tl.sum(dw3, 0)[None, :], rest < WIDTH)
