"""A per-head RMSNorm and the rotary embedding after it, forward and backward.

A head is held in three pieces: the two halves that turn into each other, and the rest, which may be
empty. So nothing moves between threads. With n the normalised head,
    y1 = n1 * cos1 - n2 * sin1,   y2 = n2 * cos2 + n1 * sin2,
where the tables have SECOND columns for the second half: 0 if the halves share theirs.
INTERLEAVED halves are the even and the odd columns. Without eps there is no norm, and without COS no rotation.
Without SIN, COS holds complex numbers.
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
def _even_and_odd(both):
    """A thread has loaded neighbours, so this only renames its registers."""
    return tl.split(tl.reshape(both, [both.shape[0], both.shape[1] // 2, 2]))


@triton.jit
def _load_halves(
    starts, live, HALF: tl.constexpr, SECOND: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
):
    if INTERLEAVED and SECOND:
        cols = tile_columns(0, 2 * BLOCK)
        first, second = _even_and_odd(load(starts + cols, live & (cols < 2 * HALF)))
    else:
        cols = tile_columns(0, BLOCK)
        first = load(starts + cols, live & (cols < HALF))
        second = load(starts + cols + SECOND, live & (cols < HALF)) if SECOND else first
    return first, second


@triton.jit
def _store_halves(starts, first, second, live, HALF: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        cols = tile_columns(0, 2 * BLOCK)
        store(starts + cols, tl.interleave(first, second), live & (cols < 2 * HALF))
    else:
        cols = tile_columns(0, BLOCK)
        store(starts + cols, first, live & (cols < HALF))
        store(starts + cols + HALF, second, live & (cols < HALF))


@triton.jit
def _load_tables(
    COS, SIN, table, live, HALF: tl.constexpr, SECOND: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
):
    cos1, cos2 = _load_halves(COS + table, live, HALF, SECOND, BLOCK, INTERLEAVED)
    if SIN is None:
        sin1, sin2, cos2 = cos2, cos2, cos1
    else:
        sin1, sin2 = _load_halves(SIN + table, live, HALF, SECOND, BLOCK, INTERLEAVED)
    return cos1, cos2, sin1, sin2


@triton.jit
def _load_weights(W, live, HALF: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED and W is not None:
        cols = tile_columns(0, 2 * BLOCK)
        first, second = _even_and_odd(load_columns(W, cols, live & (cols < 2 * HALF)))
    else:
        cols = tile_columns(0, BLOCK)
        first, second = load_columns(W, cols, live & (cols < HALF)), load_columns(W, cols + HALF, live & (cols < HALF))
    return first, second


@triton.jit
def _normalised(x, scale, W, w, OFFSET: tl.constexpr, ROUNDS: tl.constexpr):
    return rounded(normalise(x, scale, W, w, OFFSET, ROUNDS), ROUNDS, AT_RESULT)


@triton.jit
def forward_tile(
    tile, X, W, COS, SIN, Y,
    rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, table_outer, table_middle, table_inner,
    y_outer, y_middle, y_inner, x_step, y_step,
    WIDTH: tl.constexpr, HALF: tl.constexpr, SECOND: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr, UNSIGNED: tl.constexpr, INTERLEAVED: tl.constexpr, REPEATS: tl.constexpr,
):  # fmt: skip
    """A row stands for REPEATS heads, a step apart, that share its tables. Without strides, Y is dense."""
    middle_rows = _in_32_bits(middle_rows, UNSIGNED)
    row = tile_rows(tile, ROWS)
    live = row < rows
    mask = live & (tile_columns(0, BLOCK) < HALF)
    x_rows = X + _offsets(row, middle_rows, inner_rows, x_outer, x_middle, x_inner, ALIGN)
    if y_inner is None:
        y_rows = Y + row * WIDTH
    else:
        y_rows = Y + _offsets(row, middle_rows, inner_rows, y_outer, y_middle, y_inner, ALIGN)
    next1, next2 = _load_halves(x_rows, live, HALF, HALF, BLOCK, INTERLEAVED)
    later1, later2 = next1, next2
    if REPEATS > 1:
        x_step, y_step = aligned(x_step, ALIGN), aligned(y_step, ALIGN)
        later1, later2 = _load_halves(x_rows + x_step, live, HALF, HALF, BLOCK, INTERLEAVED)
    w1, w2 = _load_weights(W, live if BROADCAST_WEIGHT else True, HALF, BLOCK, INTERLEAVED)
    if COS is not None:
        table = _offsets(row, middle_rows, inner_rows, table_outer, table_middle, table_inner, ALIGN)
        cos1, cos2, sin1, sin2 = _load_tables(COS, SIN, table, live, HALF, SECOND, BLOCK, INTERLEAVED)

    for repeat in tl.static_range(REPEATS):
        x1, x2, next1, next2 = next1, next2, later1, later2
        if repeat + 2 < REPEATS:  # two heads ahead, since the compiler moves no load before a store
            later1, later2 = _load_halves(x_rows + x_step + x_step, live, HALF, HALF, BLOCK, INTERLEAVED)
        if REST_BLOCK:
            rest = tile_columns(2 * HALF, REST_BLOCK)
            rest_mask = live & (rest < WIDTH)
            x3 = masked(load(x_rows + rest, rest_mask), rest_mask)

        if eps is not None:
            total = tl.sum(masked(rounded(x1 * x1, ROUNDS, AT_SQUARE) + rounded(x2 * x2, ROUNDS, AT_SQUARE), mask), 1)
            if REST_BLOCK:
                total += tl.sum(rounded(x3 * x3, ROUNDS, AT_SQUARE), 1)
            scale = inverse_rms(total[:, None] / WIDTH, eps, ROUNDS)
            x1 = _normalised(x1, scale, W, w1, OFFSET, ROUNDS)
            x2 = _normalised(x2, scale, W, w2, OFFSET, ROUNDS)
        y1, y2 = x1, x2
        if COS is not None:
            y1 = rounded_term(x1 * cos1, ROUNDS, AT_ROTATED) - rounded_term(x2 * sin1, ROUNDS, AT_ROTATED)
            y2 = rounded_term(x2 * cos2, ROUNDS, AT_ROTATED) + rounded_term(x1 * sin2, ROUNDS, AT_ROTATED)
        _store_halves(y_rows, y1, y2, live, HALF, BLOCK, INTERLEAVED)
        if REST_BLOCK:
            if eps is not None:
                w3 = load_columns(W, rest, rest_mask if BROADCAST_WEIGHT else rest < WIDTH)
                x3 = _normalised(x3, scale, W, w3, OFFSET, ROUNDS)
            store(y_rows + rest, x3, rest_mask)
        if repeat + 1 < REPEATS:
            x_rows, y_rows = x_rows + x_step, y_rows + y_step


@triton.jit(do_not_specialize=["rows", "middle_rows"])
def rope_forward(
    X, W, COS, SIN, Y,
    rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, table_outer, table_middle, table_inner,
    y_outer, y_middle, y_inner, x_step, y_step,
    WIDTH: tl.constexpr, HALF: tl.constexpr, SECOND: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr, UNSIGNED: tl.constexpr, INTERLEAVED: tl.constexpr, REPEATS: tl.constexpr,
):  # fmt: skip
    for turn in range(tiles_per_program(tl.cdiv(rows, ROWS), PERSISTENT)):
        forward_tile(
            tile_of(turn), X, W, COS, SIN, Y,
            rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, table_outer, table_middle, table_inner,
            y_outer, y_middle, y_inner, x_step, y_step,
            WIDTH, HALF, SECOND, OFFSET, ROUNDS, ALIGN, ROWS, BLOCK, REST_BLOCK, BROADCAST_WEIGHT, UNSIGNED,
            INTERLEAVED, REPEATS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "middle_rows"])
def rope_backward(
    X, W, COS, SIN, DY, DX, DW,
    rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, dy_outer, dy_middle, dy_inner,
    table_outer, table_middle, table_inner,
    WIDTH: tl.constexpr, HALF: tl.constexpr, SECOND: tl.constexpr, OFFSET: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, STAGES: tl.constexpr,
    PERSISTENT: tl.constexpr, UNSIGNED: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Turn dy back, then do as `rms_norm_backward`. Heads are short, so their scale is computed again."""
    middle_rows = _in_32_bits(middle_rows, UNSIGNED)
    cols = tile_columns(0, BLOCK)
    if INTERLEAVED and W is not None:
        both = tile_columns(0, 2 * BLOCK)
        gain1, gain2 = _even_and_odd(load_gain(W, both, both < 2 * HALF, OFFSET))
    else:
        gain1, gain2 = load_gain(W, cols, cols < HALF, OFFSET), load_gain(W, cols + HALF, cols < HALF, OFFSET)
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
        live = row < rows
        mask = live & (cols < HALF)
        x_rows = X + _offsets(row, middle_rows, inner_rows, x_outer, x_middle, x_inner, ALIGN)
        dy_rows = DY + _offsets(row, middle_rows, inner_rows, dy_outer, dy_middle, dy_inner, ALIGN)
        if eps is not None:
            x1, x2 = _load_halves(x_rows, live, HALF, HALF, BLOCK, INTERLEAVED)
        du1, du2 = _load_halves(dy_rows, live, HALF, HALF, BLOCK, INTERLEAVED)
        if COS is not None:
            table = _offsets(row, middle_rows, inner_rows, table_outer, table_middle, table_inner, ALIGN)
            cos1, cos2, sin1, sin2 = _load_tables(COS, SIN, table, live, HALF, SECOND, BLOCK, INTERLEAVED)
            du1, du2 = du1 * cos1 + du2 * sin2, du2 * cos2 - du1 * sin1
        if REST_BLOCK:
            rest_mask = live & (rest < WIDTH)
            du3 = masked(load(dy_rows + rest, rest_mask), rest_mask)

        if eps is not None:
            total = tl.sum(masked(x1 * x1 + x2 * x2, mask), 1)
            dot = tl.sum(masked(du1 * gain1 * x1 + du2 * gain2 * x2, mask), 1)
            if REST_BLOCK:
                x3 = masked(load(x_rows + rest, rest_mask), rest_mask)
                total += tl.sum(x3 * x3, 1)
                dot += tl.sum(du3 * gain3 * x3, 1)
            scale = masked(tl.rsqrt(total[:, None] / WIDTH + tl.cast(eps, tl.float32)), live)
            pull = dot[:, None] * scale / WIDTH * scale
            dw1 += masked(du1 * x1 * scale, mask)
            dw2 += masked(du2 * x2 * scale, mask)
            du1, du2 = (du1 * gain1 - x1 * pull) * scale, (du2 * gain2 - x2 * pull) * scale
            if REST_BLOCK:
                dw3 += du3 * x3 * scale
                du3 = (du3 * gain3 - x3 * pull) * scale

        _store_halves(DX + row * WIDTH, du1, du2, live, HALF, BLOCK, INTERLEAVED)
        if REST_BLOCK:
            store(DX + row * WIDTH + rest, du3, rest_mask)

    if DW is not None:
        share = DW + tl.program_id(0) * WIDTH
        _store_halves(share, tl.sum(dw1, 0)[None, :], tl.sum(dw2, 0)[None, :], True, HALF, BLOCK, INTERLEAVED)
        if REST_BLOCK:
            store(share + rest, tl.sum(dw3, 0)[None, :], rest < WIDTH)
