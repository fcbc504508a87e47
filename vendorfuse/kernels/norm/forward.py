"""The row norms, forward: RMSNorm and, as its options, LayerNorm, normalising, and what stands around them.

A program owns ROWS rows. If BLOCK holds them whole, they stay in registers and every statistic is
taken on the way. Otherwise the same code runs over them once more for each statistic, BLOCK columns
at a time and from the cache; the compiler drops whatever follows the statistic of a pass.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.activations import activate_gate
from vendorfuse.kernels.common.powers import power
from vendorfuse.kernels.common.rounding import rounded, rounded_term, widen
from vendorfuse.kernels.common.rows import (
    aligned,
    load,
    masked,
    row_offsets,
    store,
    tile_columns,
    tile_of,
    tile_rows,
    tiles_per_program,
)
from vendorfuse.kernels.compat import let_next_start, wait_for_earlier
from vendorfuse.kernels.norm.modulation import load_rows, modulate
from vendorfuse.kernels.norm.quantize import amax_of, as_bytes, magnitude_bits, quantize, run_steps
from vendorfuse.kernels.norm.steps import (
    AT_ACTIVATION,
    AT_BRANCH,
    AT_CENTRE,
    AT_CENTRED,
    AT_DIVISOR,
    AT_INPUT,
    AT_MEAN,
    AT_NORMED,
    AT_PRODUCT,
    AT_RESULT,
    AT_ROOT,
    AT_SMOOTHED,
    AT_SQUARE,
    AT_SUM,
    inverse_rms,
    load_columns,
    normalise,
)

PASS_NAMES = ("branch", "mean", "squares", "amax", "write")  # PASSES has a bit for each
BRANCH_PASS, MEAN_PASS, SQUARES_PASS, AMAX_PASS, WRITE_PASS = map(tl.constexpr, range(len(PASS_NAMES)))


@triton.jit
def _sum(terms):
    return tl.sum(terms, 1)[:, None]


@triton.jit
def _accumulate(sums, terms):
    """Within each thread: Kunlunxin miscompiles a reduction inside a loop, and a barrier would hold up the loads."""
    if terms.shape[1] > sums.shape[1]:
        terms = tl.sum(tl.reshape(terms, [terms.shape[0], terms.shape[1] // sums.shape[1], sums.shape[1]]), 1)
    return sums + terms


@triton.jit
def _scale_and_root(total, width, eps, DIVISOR: tl.constexpr, POWER: tl.constexpr, ROUNDS: tl.constexpr):
    root = total
    if DIVISOR == "rms":
        scale = inverse_rms(total / width, eps, ROUNDS)
    elif DIVISOR == "root":
        scale = inverse_rms(total, eps, ROUNDS)
    else:
        total = rounded(total, ROUNDS, AT_MEAN)
        root = rounded(power(total, 1 / POWER), ROUNDS, AT_ROOT)
        eps = tl.cast(eps, tl.float32)
        divisor = tl.where(root < eps, eps, root) if DIVISOR == "floored" else root + eps
        scale = 1 / rounded(divisor, ROUNDS, AT_DIVISOR)
    return scale, root


@triton.jit
def _store_per_row(VALUES, at, values, live):
    if VALUES is not None:
        store(VALUES + at, values, live)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward(
    X, OTHER, W, B, BRANCH_W, SMOOTH, STATIC_SCALE,
    MOD_GATE, X2, MOD_GATE2, MOD_SCALE, MOD_SHIFT, MOD_SCALE2, MOD_SHIFT2,
    Y, Y2, SUM, QUANTIZED, QUANT_SCALE, SCALE, MEAN, ROOT, BRANCH_SCALE,
    rows, width, eps, inner_rows, x_outer, x_inner, x_step, other_outer, other_inner, other_step,
    gate_outer, gate_inner, x2_outer, x2_inner, gate2_outer, gate2_inner,
    scale_outer, scale_inner, shift_outer, shift_inner, scale2_outer, scale2_inner, shift2_outer, shift2_inner,
    y_stride, sum_stride,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PASSES: tl.constexpr, PERSISTENT: tl.constexpr, EVICT: tl.constexpr, REREAD_SUM: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr,
    OFFSET: tl.constexpr, CENTRED: tl.constexpr, REFINES: tl.constexpr, DIVISOR: tl.constexpr, POWER: tl.constexpr,
    ROUNDS: tl.constexpr, GATE: tl.constexpr, GATE_FIRST: tl.constexpr, MOD_OFFSET: tl.constexpr,
    FACTOR: tl.constexpr, BRANCH_EPS: tl.constexpr, BRANCH_OFFSET: tl.constexpr, BRANCH_ROUNDS: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, SMOOTH_DIVIDES: tl.constexpr, DYNAMIC: tl.constexpr,
    AMAX_GROUP: tl.constexpr, SCALE_STEPS: tl.constexpr, SCALES_BY_COLUMN: tl.constexpr,
    FACTOR_STEPS: tl.constexpr, DIVIDES: tl.constexpr, VALUE_STEPS: tl.constexpr, BYTE_RUN: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Every pointer but X may be None. OTHER is the gate if there is a GATE, and else the residual.

    GROUPS rows of `width` lie side by side, each with its own weights. WIDTH is the width, if it is fixed.
    X2 times its gate is added to the residual before X is. Y2 is a second modulation of the same norm.
    BRANCH_EPS is None unless X has a norm of its own before the add.
    REFINES corrects the mean by that of the centred row: far from zero, an fp32 result shows its last bits.
    REREAD_SUM says that SUM holds the sum exactly, so that a later pass need not add again.
    PDL makes it a link in a chain of dependent launches, as `linear_decode` is.
    """
    if PDL:
        wait_for_earlier()
        let_next_start()
    WHOLE: tl.constexpr = PASSES == 1 << 4
    SUM_PASS: tl.constexpr = WRITE_PASS if WHOLE else (MEAN_PASS if CENTRED else SQUARES_PASS)
    width = aligned(WIDTH if WIDTH else width, ALIGN)

    for turn in range(tiles_per_program(tl.cdiv(rows, ROWS) * GROUPS, PERSISTENT)):
        row = tile_rows(tile_of(turn) // GROUPS, ROWS)
        group = tile_of(turn) % GROUPS
        live = row < rows
        x_rows = X + row_offsets(row, inner_rows, x_outer, x_inner, ALIGN)
        if OTHER is not None:
            other_rows = OTHER + row_offsets(row, inner_rows, other_outer, other_inner, ALIGN)
        y_rows = row * (width * GROUPS if y_stride is None else aligned(y_stride, ALIGN))
        sum_rows = row * (width * GROUPS if sum_stride is None else aligned(sum_stride, ALIGN))

        mean = tl.zeros([ROWS, 1], tl.float32)
        last_block = tl.zeros([ROWS, BLOCK], tl.float32)
        branch_scale, scale, root, amax = mean, mean, mean, mean + 1
        if STATIC_SCALE is not None:
            amax = mean + widen(tl.load(STATIC_SCALE))

        for PASS in tl.static_range(5):
            sums = tl.zeros([ROWS, BLOCK if BLOCK < 8192 else 8192], tl.float32)
            drifts = sums
            maxima = tl.zeros([ROWS, BLOCK], tl.int32)
            # The last block is a part of its own. Writing starts with it, and goes backwards through the cache.
            for PART in tl.static_range((PASSES >> PASS & 1) * (1 if WHOLE else 2)):
                last = 0 if WHOLE else tl.cdiv(width, BLOCK) - 1
                for block in range(1 if (PASS != WRITE_PASS) == PART else last):
                    if PASS == WRITE_PASS:
                        start = (last - PART - block) * BLOCK
                    else:
                        start = (last if PART else block) * BLOCK
                    in_row = tile_columns(start, BLOCK) < width
                    mask = live & in_row
                    column_mask = mask if BROADCAST_WEIGHT else in_row
                    cols = tile_columns(start, BLOCK) + group * width
                    x = _load_for_pass(x_rows + cols.to(tl.int64) * x_step, mask, PASS, PASSES, REREAD_SUM, EVICT)
                    if OTHER is not None:
                        at = other_rows + cols.to(tl.int64) * other_step
                        other = _load_for_pass(at, mask, PASS, PASSES, REREAD_SUM, EVICT)
                    branch_w = load_columns(BRANCH_W, cols, column_mask)
                    w = load_columns(W, cols, column_mask)
                    b = load_columns(B, cols, column_mask)
                    x2 = load_rows(X2, x2_outer, x2_inner, row, inner_rows, cols, mask, ALIGN)
                    gate = load_rows(MOD_GATE, gate_outer, gate_inner, row, inner_rows, cols, mask, ALIGN)
                    gate2 = load_rows(MOD_GATE2, gate2_outer, gate2_inner, row, inner_rows, cols, mask, ALIGN)
                    gain = load_rows(MOD_SCALE, scale_outer, scale_inner, row, inner_rows, cols, mask, ALIGN)
                    shift = load_rows(MOD_SHIFT, shift_outer, shift_inner, row, inner_rows, cols, mask, ALIGN)

                    if BRANCH_EPS is not None:
                        squares = masked(rounded(x * x, BRANCH_ROUNDS, AT_SQUARE), mask)
                        if WHOLE:
                            branch_scale = inverse_rms(_sum(squares) / width, BRANCH_EPS, BRANCH_ROUNDS)
                        elif PASS == BRANCH_PASS:
                            sums = _accumulate(sums, squares)
                        x = normalise(x, branch_scale, BRANCH_W, branch_w, BRANCH_OFFSET, BRANCH_ROUNDS)
                        x = rounded_term(x, BRANCH_ROUNDS, AT_RESULT)
                    elif BRANCH_W is not None:
                        x *= widen(branch_w)
                    elif MOD_GATE is not None:
                        x *= widen(gate)
                    if X2 is not None:
                        other = rounded(
                            rounded_term(widen(x2) * widen(gate2), ROUNDS, AT_BRANCH) + other, ROUNDS, AT_SUM
                        )
                    h = rounded_term(x if FACTOR == 1 else x * FACTOR, ROUNDS, AT_BRANCH)
                    if GATE is not None:
                        activation, _ = activate_gate(other, GATE)
                        activation = rounded(activation, ROUNDS, AT_ACTIVATION)
                        if GATE_FIRST:
                            h *= activation
                    elif OTHER is not None:
                        h = rounded(h + other, ROUNDS, AT_SUM)
                        if SUM is not None:
                            if PASS == SUM_PASS:
                                store(SUM + sum_rows + cols, h, mask, "evict_last" if REREAD_SUM else None)
                            elif REREAD_SUM and PASS > SUM_PASS:
                                h = _load_for_pass(SUM + sum_rows + cols, mask, PASS, PASSES, False, EVICT)
                    h = rounded(h, ROUNDS, AT_INPUT)
                    if not WHOLE and (PASS != WRITE_PASS) == PART:  # the last block stays in registers
                        h = last_block if PASS == WRITE_PASS else h
                        last_block = h

                    if CENTRED:
                        if WHOLE:
                            mean = _sum(masked(h, mask)) / width
                            if REFINES:
                                mean += _sum(masked(h - mean, mask)) / width
                        elif PASS == MEAN_PASS:
                            sums = _accumulate(sums, masked(h, mask))
                        h = rounded(h - rounded(mean, ROUNDS, AT_CENTRE), ROUNDS, AT_CENTRED)
                        if REFINES and PASS == SQUARES_PASS:
                            drifts = _accumulate(drifts, masked(h, mask))
                    squares = masked(rounded(h * h if POWER == 2 else power(tl.abs(h), POWER), ROUNDS, AT_SQUARE), mask)
                    if WHOLE:
                        scale, root = _scale_and_root(_sum(squares), width, eps, DIVISOR, POWER, ROUNDS)
                    elif PASS == SQUARES_PASS:
                        sums = _accumulate(sums, squares)

                    y = normalise(h, scale, W, w, OFFSET, ROUNDS)
                    if B is not None:
                        y = rounded_term(y, ROUNDS, AT_PRODUCT) + widen(b)
                    y = rounded(y, ROUNDS, AT_NORMED)
                    if GATE is not None and not GATE_FIRST:
                        y *= activation
                    if Y2 is not None and PASS == WRITE_PASS:
                        gain2 = load_rows(MOD_SCALE2, scale2_outer, scale2_inner, row, inner_rows, cols, mask, ALIGN)
                        shift2 = load_rows(MOD_SHIFT2, shift2_outer, shift2_inner, row, inner_rows, cols, mask, ALIGN)
                        y2 = modulate(y, MOD_SCALE2, gain2, MOD_SHIFT2, shift2, MOD_OFFSET, ROUNDS)
                        store(Y2 + y_rows + cols, y2, mask, None if WHOLE else EVICT)
                    y = rounded(modulate(y, MOD_SCALE, gain, MOD_SHIFT, shift, MOD_OFFSET, ROUNDS), ROUNDS, AT_RESULT)
                    if Y is not None and PASS == WRITE_PASS:
                        store(Y + y_rows + cols, y, mask, None if WHOLE else EVICT)

                    if QUANTIZED is not None and PASS >= AMAX_PASS:
                        if SMOOTH is not None:
                            smooth = widen(load_columns(SMOOTH, cols, column_mask))
                            y = rounded(y / smooth if SMOOTH_DIVIDES else y * smooth, ROUNDS, AT_SMOOTHED)
                        if PASS == AMAX_PASS:
                            maxima = tl.maximum(maxima, magnitude_bits(y, mask))
                        elif AMAX_GROUP:
                            quantized = _quantize_groups(
                                y, mask, QUANT_SCALE, row, rows, start, width, AMAX_GROUP, SCALE_STEPS,
                                SCALES_BY_COLUMN, FACTOR_STEPS, DIVIDES, VALUE_STEPS, FORMAT, NATIVE,
                            )  # fmt: skip
                            _store_quantized(QUANTIZED, y_rows, cols, as_bytes(quantized, BYTE_RUN), mask)
                        else:
                            if WHOLE and DYNAMIC:
                                amax = amax_of(magnitude_bits(y, mask), 1)
                            quantized = quantize(y, amax, FACTOR_STEPS, DIVIDES, VALUE_STEPS, FORMAT, NATIVE)
                            _store_quantized(QUANTIZED, y_rows, cols, as_bytes(quantized, BYTE_RUN), mask)

            if PASSES >> PASS & 1:
                if PASS == BRANCH_PASS:
                    branch_scale = inverse_rms(_sum(sums) / width, BRANCH_EPS, BRANCH_ROUNDS)
                elif PASS == MEAN_PASS:
                    mean = _sum(sums) / width
                elif PASS == SQUARES_PASS:
                    scale, root = _scale_and_root(_sum(sums), width, eps, DIVISOR, POWER, ROUNDS)
                    _store_per_row(SCALE, row * GROUPS + group, scale, live)  # now, to free its registers
                    if REFINES:
                        mean += _sum(drifts) / width
                elif PASS == AMAX_PASS:
                    amax = amax_of(maxima, 1)
                if REREAD_SUM and PASS == SUM_PASS:
                    tl.debug_barrier()  # another thread may have written what this one reads next

        if WHOLE:
            _store_per_row(SCALE, row * GROUPS + group, scale, live)
        _store_per_row(MEAN, row * GROUPS + group, mean, live)
        _store_per_row(ROOT, row * GROUPS + group, root, live)
        _store_per_row(BRANCH_SCALE, row * GROUPS + group, branch_scale, live)
        if AMAX_GROUP == 0:
            _store_per_row(QUANT_SCALE, row, run_steps(amax, SCALE_STEPS), live)


@triton.jit
def _load_for_pass(
    pointers, mask, PASS: tl.constexpr, PASSES: tl.constexpr, READ_ONCE: tl.constexpr, EVICT: tl.constexpr
):
    """Keep in the cache what a later pass reads again."""
    if PASSES == 1 << 4:
        values = load(pointers, mask, EVICT)
    elif READ_ONCE:
        values = load(pointers, mask)
    else:
        values = load(pointers, mask, "evict_first" if PASS == WRITE_PASS else "evict_last")
    return values


@triton.jit
def _store_quantized(QUANTIZED, starts, cols, quantized, mask):
    """Eight to a thread, as they were loaded: sixteen would take a trip through shared memory."""
    tl.store(
        QUANTIZED + tl.max_contiguous(starts + cols, [1, 8 if cols.shape[1] > 8 else cols.shape[1]]), quantized, mask
    )


@triton.jit
def _quantize_groups(
    y, mask, QUANT_SCALE, row, rows, start, width,
    GROUP: tl.constexpr, SCALE_STEPS: tl.constexpr, BY_COLUMN: tl.constexpr,
    FACTOR_STEPS: tl.constexpr, DIVIDES: tl.constexpr, VALUE_STEPS: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """The quantized values, with a scale for every GROUP columns. Stores the scales."""
    ROWS: tl.constexpr = y.shape[0]
    COUNT: tl.constexpr = y.shape[1] // GROUP
    amax = amax_of(tl.reshape(magnitude_bits(y, mask), [ROWS, COUNT, GROUP]), 2)
    if QUANT_SCALE is not None:
        group = tile_columns(start // GROUP, COUNT).to(tl.int64)
        at = row + group * rows if BY_COLUMN else row * (width // GROUP) + group
        scales = tl.reshape(run_steps(amax, SCALE_STEPS), [ROWS, COUNT])
        store(QUANT_SCALE + at, scales, (row < rows) & (group < width // GROUP))
    quantized = quantize(tl.reshape(y, [ROWS, COUNT, GROUP]), amax, FACTOR_STEPS, DIVIDES, VALUE_STEPS, FORMAT, NATIVE)
    return tl.reshape(quantized, [ROWS, COUNT * GROUP])
