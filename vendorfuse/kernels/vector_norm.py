"""Vector norms and their gradients.

A tensor is seen as [rows, width] with a norm for each row. Either axis may be the contiguous one, and
each may be two dims of the tensor. The order is P, or EXTREME * inf if EXTREME is 1 or -1.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.powers import power
from vendorfuse.kernels.common.rounding import point, rounded, widen
from vendorfuse.kernels.common.rows import aligned, store, tile_of, tiles_per_program

POINTS = ("term", "sum")
AT_TERM, AT_SUM = map(point, range(2))
INF_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _offsets(index, inner, outer_stride, stride, OWN: tl.constexpr, OTHER: tl.constexpr):
    """Along one axis. OWN and OTHER are the vector lengths along it and along the other; one of them is 1."""
    if inner is None:
        offsets = index * aligned(stride, OTHER)
    else:
        run = aligned(inner, OWN)
        offsets = index // run * aligned(outer_stride, OWN * OTHER) + index % run * aligned(stride, OTHER)
    return offsets


@triton.jit
def _rank(x, EXTREME: tl.constexpr):
    """An integer that is highest for the most extreme magnitude, and for NaN, which a float maximum may drop."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if EXTREME < 0:
        bits = tl.where(bits > INF_BITS, 1, -bits)  # -1 is a NaN too
    return bits


@triton.jit
def _term(x, P: tl.constexpr, ROUNDS: tl.constexpr):
    if P == 0:
        term = tl.where(x == 0, 0.0, 1.0)
    else:
        term = rounded(power(tl.abs(x), P), ROUNDS, AT_TERM)
    return term


@triton.jit
def _root(total, P: tl.constexpr):
    if P == 0:
        root = total
    elif P == 2:
        root = tl.sqrt_rn(total)  # `tl.sqrt` flushes subnormals
    else:
        root = power(total, 1 / P)
    return root


@triton.jit
def vector_norm_forward(
    X, X_TIES, Y, TOTAL, TIES,
    rows, width, splits,
    inner_rows, row_outer, row_step, inner_cols, col_outer, col_step,
    P: tl.constexpr, EXTREME: tl.constexpr, ROUNDS: tl.constexpr, OF_TOTALS: tl.constexpr,
    ROW_ALIGN: tl.constexpr, COL_ALIGN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, UNROLL: tl.constexpr, PERSISTENT: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """Y is the norm, TOTAL the fp32 sum of powers or extreme, and TIES how many reach the extreme. Each may be None.

    With several splits of each row there is no Y, and the others are [splits, rows]. A second launch,
    OF_TOTALS, then takes them as X and X_TIES.
    """
    for turn in range(tiles_per_program(tl.cdiv(rows, ROWS) * splits, PERSISTENT)):
        tile = tile_of(turn)
        split = (tile % splits).to(tl.int64)
        row = (tile // splits).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        live = row < aligned(rows, ROW_ALIGN)
        starts = _offsets(row, inner_rows, row_outer, row_step, ROW_ALIGN, COL_ALIGN)[:, None]

        sums = tl.zeros([ROWS, BLOCK], tl.float32)  # of the terms, or of the ties
        best = tl.full([ROWS, BLOCK], -INF_BITS if EXTREME < 0 else 0, tl.int32)
        for start in range(split * (UNROLL * BLOCK), width, splits * (UNROLL * BLOCK)):
            for step in tl.static_range(UNROLL):  # more loads in flight for the same accumulators
                cols = tl.multiple_of(start, BLOCK) + step * BLOCK + tl.arange(0, BLOCK)
                mask = live[:, None] & (cols < aligned(width, COL_ALIGN))[None, :]
                at = starts + _offsets(cols, inner_cols, col_outer, col_step, COL_ALIGN, ROW_ALIGN)[None, :]
                x = widen(tl.load(X + at, mask, eviction_policy=EVICT))
                if EXTREME == 0:
                    sums = tl.where(mask, sums + (x if OF_TOTALS else _term(x, P, ROUNDS)), sums)
                else:
                    rank = _rank(x, EXTREME)
                    new_best = tl.where(mask, tl.maximum(best, rank), best)
                    if TIES is not None:
                        count = tl.load(X_TIES + at, mask) if OF_TOTALS else 1.0
                        sums = tl.where(best == new_best, sums, 0.0) + tl.where(mask & (rank == new_best), count, 0.0)
                    best = new_best

        out = split * rows + row
        if EXTREME == 0:
            total = tl.sum(sums, 1)
        else:
            top = tl.max(best, 1)
            total = (top * EXTREME).to(tl.float32, bitcast=True)
            if TIES is not None:
                tl.store(TIES + out, tl.sum(tl.where(best == top[:, None], sums, 0.0), 1), live)
        if Y is not None:
            total = rounded(total, ROUNDS, AT_SUM)
            store(Y + out, _root(total, P), live)
        if TOTAL is not None:
            tl.store(TOTAL + out, total, live)


@triton.jit
def _row_factor(dy, total, ties, P: tl.constexpr, EXTREME: tl.constexpr, BY_HAND: tl.constexpr):
    if EXTREME != 0:
        factor = dy / ties
        if BY_HAND:
            factor = tl.where(total == total, factor, total)
    else:
        factor = dy / _root(total, P) if P == 2 else dy * power(total, 1 / P - 1)
        if P > 1 and not BY_HAND:
            factor = tl.where(total == 0, dy * 0 if P == 2 else 0.0, factor)  # torch's keeps dy's NaN at 2 only
    return factor


@triton.jit
def _element_factor(x, total, P: tl.constexpr, EXTREME: tl.constexpr, BY_HAND: tl.constexpr):
    sign = tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))
    if EXTREME != 0:
        factor = tl.where(tl.abs(x) == total, sign, 0.0)
    elif P >= 2:
        factor = x * power(tl.abs(x), P - 2)
    else:
        factor = sign * power(tl.abs(x), P - 1)
        if P < 1 and not BY_HAND:
            factor = tl.where(x == 0, 0.0, factor)
    return factor


@triton.jit
def vector_norm_backward(
    X, DY, TOTAL, TIES, DX,
    rows, width,
    inner_rows, row_outer, row_step, dx_row_outer, dx_row_step,
    inner_cols, col_outer, col_step, dx_col_outer, dx_col_step,
    P: tl.constexpr, EXTREME: tl.constexpr, BY_HAND: tl.constexpr,
    ROW_ALIGN: tl.constexpr, COL_ALIGN: tl.constexpr, BY_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """DX from the forward's TOTAL and TIES. Tiles run along the contiguous axis."""
    blocks = tl.cast(tl.cdiv(rows, ROWS) if BY_COLUMNS else tl.cdiv(width, BLOCK), tl.int32)
    for turn in range(tiles_per_program(tl.cdiv(rows, ROWS) * tl.cdiv(width, BLOCK), PERSISTENT)):
        tile = tile_of(turn)
        along, across = (tile % blocks).to(tl.int64), (tile // blocks).to(tl.int64)
        row = (along if BY_COLUMNS else across) * ROWS + tl.arange(0, ROWS)
        cols = (across if BY_COLUMNS else along) * BLOCK + tl.arange(0, BLOCK)
        live = row < aligned(rows, ROW_ALIGN)
        mask = live[:, None] & (cols < aligned(width, COL_ALIGN))[None, :]

        at = _offsets(row, inner_rows, row_outer, row_step, ROW_ALIGN, COL_ALIGN)[:, None]
        at += _offsets(cols, inner_cols, col_outer, col_step, COL_ALIGN, ROW_ALIGN)[None, :]
        x = widen(tl.load(X + at, mask, eviction_policy=EVICT))
        total = tl.load(TOTAL + row, live)
        ties = 1.0 if TIES is None else tl.load(TIES + row, live)
        factor = _row_factor(widen(tl.load(DY + row, live)), total, ties, P, EXTREME, BY_HAND)

        out = _offsets(row, inner_rows, dx_row_outer, dx_row_step, ROW_ALIGN, COL_ALIGN)[:, None]
        out += _offsets(cols, inner_cols, dx_col_outer, dx_col_step, COL_ALIGN, ROW_ALIGN)[None, :]
        store(DX + out, _element_factor(x, total[:, None], P, EXTREME, BY_HAND) * factor[:, None], mask)
