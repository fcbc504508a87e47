"""(Add and) RMSNorm, forward.

A program owns ROWS rows. If BLOCK holds them WHOLE, they stay in registers between the sum of squares
and the scaling. Otherwise they are read twice, BLOCK columns at a time, the second time from the cache.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.rounding import point, rounded, widen
from vendorfuse.kernels.rows import aligned, load, row_offsets, store, tile_columns, tile_rows

POINTS = ("sum", "input", "square", "mean", "variance", "root", "scale", "weight", "gain", "partial", "product")
AT_SUM, AT_INPUT, AT_SQUARE, AT_MEAN, AT_VARIANCE, AT_ROOT = map(point, range(6))
AT_SCALE, AT_WEIGHT, AT_GAIN, AT_PARTIAL, AT_PRODUCT = map(point, range(6, 11))


@triton.jit
def _load_input(X, R, x_step, r_step, cols, mask, ROUNDS: tl.constexpr, EVICT: tl.constexpr):
    h = load(X + cols.to(tl.int64) * x_step, mask, EVICT)
    if R is not None:
        h = rounded(h + load(R + cols.to(tl.int64) * r_step, mask, EVICT), ROUNDS, AT_SUM)
    return h


@triton.jit
def _load_weight(W, cols, mask):
    if W is not None:
        # Once for each row: in the tile's own shape, the weight needs no trip through shared memory.
        w = tl.load(W + tl.broadcast_to(cols, mask.shape), mask, other=0.0)
    else:
        w = 1.0
    return w


@triton.jit
def _sum_of_squares(h, ROUNDS: tl.constexpr):
    h = rounded(h, ROUNDS, AT_INPUT)
    return tl.sum(rounded(h * h, ROUNDS, AT_SQUARE), 1)


@triton.jit
def _inverse_rms(mean, eps, ROUNDS: tl.constexpr):
    variance = rounded(rounded(mean, ROUNDS, AT_MEAN) + tl.cast(eps, tl.float32), ROUNDS, AT_VARIANCE)
    if AT_ROOT * 3 & ROUNDS:
        scale = 1 / rounded(tl.sqrt(variance), ROUNDS, AT_ROOT)
    else:
        scale = tl.rsqrt(variance)
    return scale


@triton.jit
def _normalise(h, scale, W, w, OFFSET: tl.constexpr, WEIGHT_FIRST: tl.constexpr, ROUNDS: tl.constexpr):
    h = rounded(h, ROUNDS, AT_INPUT)
    scale = rounded(scale, ROUNDS, AT_SCALE)
    if W is None:
        y = h * scale
    else:
        gain = rounded(widen(w), ROUNDS, AT_WEIGHT)
        if OFFSET != 0:
            gain = rounded(gain + OFFSET, ROUNDS, AT_GAIN)
        if WEIGHT_FIRST:
            y = rounded(h * gain, ROUNDS, AT_PARTIAL) * scale
        else:
            y = rounded(h * scale, ROUNDS, AT_PARTIAL) * gain
    return rounded(y, ROUNDS, AT_PRODUCT)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward(
    X, R, W, Y, SUM, SCALE,
    rows, width, eps, inner_rows,
    x_outer, x_inner, x_step, r_outer, r_inner, r_step,
    OFFSET: tl.constexpr, WEIGHT_FIRST: tl.constexpr, ROUNDS: tl.constexpr, ALIGN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr, EVICT: tl.constexpr,
    REREAD_SUM: tl.constexpr,
):  # fmt: skip
    """Y = norm(X + R) * (W + OFFSET). R, W and the outputs SUM and SCALE may be None.

    REREAD_SUM says that SUM holds the sum exactly, so that a second pass need not add again.
    """
    width = aligned(width, ALIGN)
    row = tile_rows(tl.program_id(0), ROWS)
    live = row < rows
    out = row * width
    X += row_offsets(row, inner_rows, x_outer, x_inner, ALIGN)
    if R is not None:
        R += row_offsets(row, inner_rows, r_outer, r_inner, ALIGN)

    if WHOLE:
        cols = tile_columns(0, BLOCK)
        mask = live & (cols < width)
        h = _load_input(X, R, x_step, r_step, cols, mask, ROUNDS, EVICT)
        w = _load_weight(W, cols, mask)
        if SUM is not None:
            store(SUM + out + cols, h, mask)
        total = _sum_of_squares(h, ROUNDS)
    else:
        total = tl.zeros([ROWS], tl.float32)
        for start in range(0, width, BLOCK):
            cols = tile_columns(start, BLOCK)
            mask = live & (cols < width)
            h = _load_input(X, R, x_step, r_step, cols, mask, ROUNDS, "" if REREAD_SUM else "evict_last")
            if SUM is not None:
                store(SUM + out + cols, h, mask, "evict_last" if REREAD_SUM else "")
            total += _sum_of_squares(h, ROUNDS)

    scale = _inverse_rms(total[:, None] / width, eps, ROUNDS)
    if SCALE is not None:
        tl.store(SCALE + row, scale, live)

    if WHOLE:
        store(Y + out + cols, _normalise(h, scale, W, w, OFFSET, WEIGHT_FIRST, ROUNDS), mask)
    else:
        if REREAD_SUM:
            tl.debug_barrier()  # another thread may have written what this one reads
        blocks = tl.cdiv(width, BLOCK)
        for block in range(blocks):  # backwards, since the last block is the freshest in the cache
            cols = tile_columns((blocks - 1 - block) * BLOCK, BLOCK)
            mask = live & (cols < width)
            if REREAD_SUM:
                h = load(SUM + out + cols, mask, "evict_first")
            else:
                h = _load_input(X, R, x_step, r_step, cols, mask, ROUNDS, "evict_first")
            w = _load_weight(W, cols, mask)
            store(Y + out + cols, _normalise(h, scale, W, w, OFFSET, WEIGHT_FIRST, ROUNDS), mask)
