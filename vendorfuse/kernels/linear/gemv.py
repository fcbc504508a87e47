"""Linears of 1 to 64 rows, with the norm before them and the activation or the residual add after.

The time goes into reading the weights, so every program can repeat the norm for itself, from the cache.
A program owns BLOCK columns of one result. Rows of x are a tile's first axis, and weights' rows likewise.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import narrow, rounded, rounded_term, widen
from vendorfuse.kernels.common.rows import aligned, load, masked, store, tile_columns, tile_of, tiles_per_program
from vendorfuse.kernels.compat import let_next_start, wait_for_earlier
from vendorfuse.kernels.linear.epilogue import as_stored, finish
from vendorfuse.kernels.linear.products import accumulate, adapter_term, product_scale, rounded_product, total, zeros
from vendorfuse.kernels.linear.weights import dequantized, load_weights, prefetch_weights
from vendorfuse.kernels.norm.steps import (
    AT_BRANCH,
    AT_CENTRE,
    AT_CENTRED,
    AT_INPUT,
    AT_NORMED,
    AT_PRODUCT,
    AT_RESULT,
    AT_SQUARE,
    AT_SUM,
    inverse_rms,
    normalise,
)

# PASSES has a bit for each: the branch's squares, the mean, what is left of it, and the squares.
BRANCH_PASS, SQUARES_PASS = tl.constexpr(0), tl.constexpr(3)


@triton.jit
def _unless_held(held, IS_HELD: tl.constexpr, P, at, mask):
    """The compiler moves no load over a reduction, so a row that fits in one step is loaded before them all."""
    if P is None or IS_HELD:
        values = held
    else:
        values = tl.load(P + at, mask, 0.0)
    return values


@triton.jit
def _summed(
    X, x_at, held_x, RESIDUAL, residual_at, held_residual, BRANCH_W, w_at, held_w, live, k, branch_scale,
    K: tl.constexpr, WHOLE: tl.constexpr, ROUNDS: tl.constexpr,
    FACTOR: tl.constexpr, BRANCH_EPS: tl.constexpr, BRANCH_OFFSET: tl.constexpr, BRANCH_ROUNDS: tl.constexpr,
):  # fmt: skip
    """Columns k of what the norm reads."""
    mask = live & (k < K)
    h = widen(_unless_held(held_x, WHOLE, X, x_at + k, mask))
    branch_w = _unless_held(held_w, WHOLE, BRANCH_W, w_at, w_at < K)
    if BRANCH_EPS is not None:
        h = rounded_term(
            normalise(h, branch_scale, BRANCH_W, branch_w, BRANCH_OFFSET, BRANCH_ROUNDS), BRANCH_ROUNDS, AT_RESULT
        )
    elif BRANCH_W is not None:
        h *= widen(branch_w)
    if RESIDUAL is not None:
        h = rounded_term(h * FACTOR, ROUNDS, AT_BRANCH)
        h = rounded(h + widen(_unless_held(held_residual, WHOLE, RESIDUAL, residual_at + k, mask)), ROUNDS, AT_SUM)
    return h


@triton.jit
def _centred(h, mean, CENTRED: tl.constexpr, ROUNDS: tl.constexpr):
    h = rounded(h, ROUNDS, AT_INPUT)
    if CENTRED:
        h = rounded(h - rounded(mean, ROUNDS, AT_CENTRE), ROUNDS, AT_CENTRED)
    return h


@triton.jit
def project(
    X, RESIDUAL, NORM_W, NORM_B, BRANCH_W, W, SCALE, ZERO, BIAS, UP, UP_SCALE, UP_ZERO, UP_BIAS, ADDEND, Y, NORMED, SUM,
    H, B, UP_H, UP_B, tile, origin, rows, eps, x_row, residual_row, w_row, up_row, N, FIRST: tl.constexpr,
    DEPTH: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, ADAPTER_SCALE: tl.constexpr,
    K: tl.constexpr, PASSES: tl.constexpr, CENTRED: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    FACTOR: tl.constexpr, BRANCH_EPS: tl.constexpr, BRANCH_OFFSET: tl.constexpr, BRANCH_ROUNDS: tl.constexpr,
    ACTIVATION: tl.constexpr, TF32: tl.constexpr, PDL: tl.constexpr, PREFETCH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH_BLOCK: tl.constexpr, SPLITS: tl.constexpr, ZERO_MASKED: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr, BY_COLUMN: tl.constexpr, AHEAD: tl.constexpr, dtype: tl.constexpr,
    CODES: tl.constexpr, PACKED: tl.constexpr, CODE_OFFSET: tl.constexpr, CODE_FACTOR: tl.constexpr,
    FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """One tile of one linear, or of a gate and its UP.

    X and the weights point at column `origin` of DEPTH, and K columns are read. Of only a part, Y takes the bare sums.
    """
    WEIGHTS: tl.constexpr = tl.float32 if ROWS == 1 else dtype  # the tensor cores need them rounded
    GATED: tl.constexpr = FIRST & (UP is not None)
    WHOLE: tl.constexpr = K <= DEPTH_BLOCK
    # Whether the first step's weights are loaded before the loop. That would hold up a pipelined loop's own loads.
    EARLY: tl.constexpr = WHOLE | (ROWS == 1)
    # As loaded, x can go straight to shared memory, in the same pipeline as the weights.
    AS_LOADED: tl.constexpr = (not EARLY) & (PASSES == 0) & (X.dtype.element_ty == dtype) & (not ZERO_MASKED)
    cols = tile * BLOCK + tl.arange(0, BLOCK)
    span = tile_columns(0, DEPTH_BLOCK)
    if BROADCAST_WEIGHT:  # the norm's weights over the rows, as `load_columns` does
        span = tl.broadcast_to(span, [ROWS, DEPTH_BLOCK])
    if PDL:
        if not PREFETCH:
            wait_for_earlier()
    if EARLY:
        first_w = load_weights(
            W, w_row, cols, 0, N, K, DEPTH_BLOCK, SPLITS, BY_COLUMN, ZERO_MASKED, PACKED, ROWS, dtype
        )
        if GATED:
            first_up = load_weights(
                UP, up_row, cols, 0, N, K, DEPTH_BLOCK, SPLITS, BY_COLUMN, ZERO_MASKED, PACKED, ROWS, dtype
            )
    if AHEAD:
        prefetch_weights(W, w_row, cols, N, K // PACKED, DEPTH_BLOCK // PACKED if EARLY else 0, AHEAD)
        if GATED:
            prefetch_weights(UP, up_row, cols, N, K // PACKED, DEPTH_BLOCK // PACKED if EARLY else 0, AHEAD)
    held_w = _unless_held(1.0, not WHOLE, NORM_W, span, span < K)
    held_b = _unless_held(0.0, not WHOLE, NORM_B, span, span < K)
    held_branch_w = _unless_held(1.0, not WHOLE, BRANCH_W, span, span < K)
    if PDL:
        if PREFETCH:
            wait_for_earlier()
        let_next_start()  # only now: the next kernel's prefetch counts on all before this one being done

    row, col = tl.arange(0, ROWS).to(tl.int64)[:, None], cols[None, :]
    live, x_at, residual_at = row < rows, row * x_row, row * residual_row
    held_x = _unless_held(0.0, not WHOLE, X, x_at + span, live & (span < K))
    held_residual = _unless_held(0.0, not WHOLE, RESIDUAL, residual_at + span, live & (span < K))
    addend = _unless_held(0.0, not FIRST, ADDEND, row * N + col, live & (col < N))
    bias = _unless_held(0.0, False, BIAS, col, col < N)
    up_bias = _unless_held(0.0, not FIRST, UP_BIAS, col, col < N)
    y_scale = product_scale(SCALE, col, N, BLOCK_ROWS, FORMAT)
    up_scale = product_scale(UP_SCALE, col, N, BLOCK_ROWS, FORMAT)
    term = adapter_term(H, B, rows, cols, N, RANK, RANK_BLOCK, ADAPTER_SCALE, ROWS)
    up_term = adapter_term(UP_H, UP_B if FIRST else None, rows, cols, N, RANK, RANK_BLOCK, ADAPTER_SCALE, ROWS)

    mean = tl.zeros([ROWS, 1], tl.float32)
    branch_scale, scale = mean, mean
    for PASS in tl.static_range(4):
        if PASSES >> PASS & 1:
            sums = tl.zeros([ROWS, DEPTH_BLOCK], tl.float32)
            for start in range(0, K, DEPTH_BLOCK):
                k = tile_columns(start, DEPTH_BLOCK)
                if PASS == BRANCH_PASS:
                    x = widen(_unless_held(held_x, WHOLE, X, x_at + k, live & (k < K)))
                    terms = rounded(x * x, BRANCH_ROUNDS, AT_SQUARE)
                else:
                    terms = _summed(
                        X, x_at, held_x, RESIDUAL, residual_at, held_residual, BRANCH_W, start + span, held_branch_w,
                        live, k, branch_scale, K, WHOLE, ROUNDS, FACTOR, BRANCH_EPS, BRANCH_OFFSET, BRANCH_ROUNDS,
                    )  # fmt: skip
                    if PASS == SQUARES_PASS:
                        terms = _centred(terms, mean, CENTRED, ROUNDS)
                        terms = rounded(terms * terms, ROUNDS, AT_SQUARE)
                    else:
                        terms = rounded(terms, ROUNDS, AT_INPUT) - mean
                sums += masked(terms, live & (k < K))
            average = tl.sum(sums, 1)[:, None] / K
            if PASS == BRANCH_PASS:
                branch_scale = inverse_rms(average, BRANCH_EPS, BRANCH_ROUNDS)
            elif PASS == SQUARES_PASS:
                scale = inverse_rms(average, eps, ROUNDS)
            else:
                mean += average

    acc = zeros(ROWS, BLOCK, DEPTH_BLOCK, SPLITS, CODES, BY_COLUMN)
    up = acc
    for LATER in tl.static_range(0 if EARLY else 1, 1 if WHOLE else 2):
        for start in range(DEPTH_BLOCK if LATER & EARLY else 0, K if LATER else DEPTH_BLOCK, DEPTH_BLOCK):
            k = tile_columns(start, DEPTH_BLOCK)
            mask = live & (k < K)
            x = _summed(
                X, x_at, held_x, RESIDUAL, residual_at, held_residual, BRANCH_W, k, held_branch_w,
                live, k, branch_scale, K, WHOLE, ROUNDS, FACTOR, BRANCH_EPS, BRANCH_OFFSET, BRANCH_ROUNDS,
            )  # fmt: skip
            if FIRST & (SUM is not None):
                store(SUM + row * K + k, x, mask & (tile == 0))
            if PASSES:
                x = _centred(x, mean, CENTRED, ROUNDS)
                x = normalise(x, scale, NORM_W, _unless_held(held_w, WHOLE, NORM_W, k, k < K), OFFSET, ROUNDS)
                if NORM_B is not None:
                    x = rounded_term(x, ROUNDS, AT_PRODUCT) + widen(_unless_held(held_b, WHOLE, NORM_B, k, k < K))
                x = rounded(rounded(x, ROUNDS, AT_NORMED), ROUNDS, AT_RESULT)
                if FIRST & (NORMED is not None):
                    store(NORMED + row * K + k, x, mask & (tile == 0))
            operand = tl.load(X + x_at + k, mask, 0.0) if AS_LOADED else narrow(masked(x, mask), dtype)
            for SECOND in tl.static_range(2 if GATED else 1):
                if LATER:
                    stored = load_weights(
                        UP if SECOND else W, up_row if SECOND else w_row, cols, start, N, K, DEPTH_BLOCK, SPLITS,
                        BY_COLUMN, ZERO_MASKED, PACKED, ROWS, dtype,
                    )  # fmt: skip
                else:
                    stored = first_up if SECOND else first_w
                w = dequantized(
                    stored, UP_SCALE if SECOND else SCALE, UP_ZERO if SECOND else ZERO, cols, origin, start, N, K,
                    DEPTH, DEPTH_BLOCK, CODES, CODE_OFFSET, CODE_FACTOR, FORMAT, BLOCK_ROWS, GROUP, RUN, WEIGHTS,
                )  # fmt: skip
                if SECOND:
                    up = accumulate(up, operand, w, SPLITS, TF32)
                else:
                    acc = accumulate(acc, operand, w, SPLITS, TF32)

    y = total(acc, ROWS, SPLITS)
    if K == DEPTH:
        y = rounded_product(y, y_scale, BIAS, bias, FORMAT, dtype)
    if B is not None:
        y = as_stored(y + term, dtype)
    if FIRST & (ACTIVATION is not None):
        up_y = rounded_product(total(up, ROWS, SPLITS), up_scale, UP_BIAS, up_bias, FORMAT, dtype)
        if UP_B is not None:
            up_y = as_stored(up_y + up_term, dtype)
        y, _ = finish(y, up_y, y, ACTIVATION, GATED, False, dtype)
    if FIRST & (ADDEND is not None):
        y += widen(addend)
    store(Y + row * N + col, y, live & (col < N))


@triton.jit(do_not_specialize=["rows"])
def linear_decode(
    X, RESIDUAL, NORM_W, NORM_B, BRANCH_W, W0, W1, W2, UP, BIAS0, BIAS1, BIAS2, UP_BIAS, ADDEND,
    SCALE0, SCALE1, SCALE2, UP_SCALE, ZERO0, ZERO1, ZERO2, UP_ZERO, H0, H1, H2, UP_H, B0, B1, B2, UP_B,
    Y0, Y1, Y2, NORMED, SUM, rows, eps, x_row, residual_row, w0_row, w1_row, w2_row, up_row, N0, N1, N2,
    K: tl.constexpr, PASSES: tl.constexpr, CENTRED: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    FACTOR: tl.constexpr, BRANCH_EPS: tl.constexpr, BRANCH_OFFSET: tl.constexpr, BRANCH_ROUNDS: tl.constexpr,
    ACTIVATION: tl.constexpr, TF32: tl.constexpr, PDL: tl.constexpr, PREFETCH: tl.constexpr, LINEARS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH_BLOCK: tl.constexpr, SPLITS: tl.constexpr, ZERO_MASKED: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr, BY_COLUMN: tl.constexpr, ALIGN: tl.constexpr, AHEAD: tl.constexpr,
    CODES: tl.constexpr, PACKED: tl.constexpr, CODE_OFFSET: tl.constexpr, CODE_FACTOR: tl.constexpr,
    FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, ADAPTER_SCALE: tl.constexpr, PARTS: tl.constexpr,
    PERSISTENT: tl.constexpr,
):  # fmt: skip
    """Up to three linears of one input. The activation, UP and ADDEND belong to the first, and NORMED and SUM are
    stored by its first tile. An absent linear has an N of 0.

    With PDL it may start while the kernel before it runs. With PREFETCH it then asks for weights before it waits,
    and brings AHEAD more columns of them to L2. Weights that lie BY_COLUMN have `w_row` between their columns.
    ALIGN, if set, divides every stride and width. Triton sees for itself only a multiple of 16.

    With several PARTS there is one bare linear, whose depth is PARTS * K. Y0 takes each part's sums, for `linear_join`.

    Quantized weights all have one format: see `weights`. An H and its B are the factors of a low-rank adapter.
    """
    if ALIGN:
        x_row, residual_row, up_row = aligned(x_row, ALIGN), aligned(residual_row, ALIGN), aligned(up_row, ALIGN)
        w0_row, w1_row, w2_row = aligned(w0_row, ALIGN), aligned(w1_row, ALIGN), aligned(w2_row, ALIGN)
        if BY_COLUMN:
            N0, N1, N2 = aligned(N0, ALIGN), aligned(N1, ALIGN), aligned(N2, ALIGN)
    dtype: tl.constexpr = X.dtype.element_ty if PARTS > 1 else Y0.dtype.element_ty
    second, third = tl.cdiv(N0, BLOCK), tl.cdiv(N0, BLOCK) + tl.cdiv(N1, BLOCK)
    for turn in range(tiles_per_program((third + tl.cdiv(N2, BLOCK)) * PARTS, PERSISTENT)):
        x, w0, y0, origin = X, W0, Y0, 0
        if PARTS > 1:
            part = (tile_of(turn) % PARTS).to(tl.int64)
            x, w0, y0 = X + part * K, W0 + part * (K // PACKED) * (w0_row if BY_COLUMN else 1), Y0 + part * rows * N0
            origin = part.to(tl.int32) * K
        for AT in tl.static_range(LINEARS):
            tile = tile_of(turn) // PARTS - (0 if AT == 0 else second if AT == 1 else third)
            width = N0 if AT == 0 else N1 if AT == 1 else N2
            if (tile >= 0) & (tile * BLOCK < width):
                project(
                    x, RESIDUAL, NORM_W, NORM_B, BRANCH_W, w0 if AT == 0 else W1 if AT == 1 else W2,
                    SCALE0 if AT == 0 else SCALE1 if AT == 1 else SCALE2,
                    ZERO0 if AT == 0 else ZERO1 if AT == 1 else ZERO2,
                    BIAS0 if AT == 0 else BIAS1 if AT == 1 else BIAS2, UP, UP_SCALE, UP_ZERO, UP_BIAS, ADDEND,
                    y0 if AT == 0 else Y1 if AT == 1 else Y2, NORMED, SUM,
                    H0 if AT == 0 else H1 if AT == 1 else H2, B0 if AT == 0 else B1 if AT == 1 else B2, UP_H, UP_B,
                    tile, origin, rows, eps, x_row, residual_row, w0_row if AT == 0 else w1_row if AT == 1 else w2_row,
                    up_row, width, AT == 0, PARTS * K, RANK, RANK_BLOCK, ADAPTER_SCALE,
                    K, PASSES, CENTRED, OFFSET, ROUNDS, FACTOR, BRANCH_EPS, BRANCH_OFFSET, BRANCH_ROUNDS,
                    ACTIVATION, TF32, PDL, PREFETCH, ROWS, BLOCK, DEPTH_BLOCK, SPLITS, ZERO_MASKED,
                    BROADCAST_WEIGHT, BY_COLUMN, AHEAD, dtype, CODES, PACKED, CODE_OFFSET, CODE_FACTOR, FORMAT,
                    BLOCK_ROWS, GROUP, RUN,
                )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def linear_join(
    SUMS, SCALE, BIAS, ADDEND, Y, rows, N, PARTS: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
    FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """Add up the parts of `linear_decode` in a fixed order, and do its epilogue."""
    if PDL:
        wait_for_earlier()
        let_next_start()
    count = rows.to(tl.int64) * N
    for turn in range(tiles_per_program(tl.cdiv(count, ROWS * BLOCK), PERSISTENT)):
        at = tile_of(turn).to(tl.int64) * (ROWS * BLOCK) + tl.arange(0, ROWS * BLOCK)
        bias = _unless_held(0.0, False, BIAS, at % N, at < count)
        y = load(SUMS + at, at < count)
        for part in tl.static_range(1, PARTS):
            y += load(SUMS + part * count + at, at < count)
        scale = product_scale(SCALE, at % N, N, BLOCK_ROWS, FORMAT)
        y = rounded_product(y, scale, BIAS, bias, FORMAT, Y.dtype.element_ty)
        if ACTIVATION is not None:
            y, _ = finish(y, y, y, ACTIVATION, False, False, Y.dtype.element_ty)
        if ADDEND is not None:
            y += load(ADDEND + at, at < count)
        store(Y + at, y, at < count)
