"""The decode linear with its weight picked by an index, for the experts of a few tokens.

A *pair* is a token and one of its TOP_K choices. A program owns BLOCK columns of one pair's product.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.activations import activate
from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.common.rows import load, masked, store, tile_columns, tile_of, tiles_per_program
from vendorfuse.kernels.compat import let_next_start, wait_for_earlier
from vendorfuse.kernels.linear.epilogue import as_stored
from vendorfuse.kernels.linear.products import accumulate, product_scale, rounded_product, zeros
from vendorfuse.kernels.linear.weights import dequantized, load_weights

# A load that comes before the wait for earlier kernels must not be served by what they left in L1.
FROM_L2 = tl.constexpr(".cg")


@triton.jit
def _sort_keys(scores, place, SPAN: tl.constexpr, IS_NARROW: tl.constexpr):
    """Distinct integers in the order of the scores. Of equal ones the first is the largest, as in CUDA's `topk`."""
    bits = scores.to(tl.int32, bitcast=True)
    keys = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    if IS_NARROW:  # a score of 16 bits leaves the low ones free
        keys, lowest = keys & -SPAN, -(2**31)
    else:
        keys, lowest = keys.to(tl.int64) << 32, -(2**63)
    return keys | (SPAN - 1 - place), lowest


@triton.jit
def _route(
    LOGITS, pair, CHOICES: tl.constexpr, SPAN: tl.constexpr, TOP_K: tl.constexpr, RENORMALISED: tl.constexpr,
    ROUNDING: tl.constexpr,
):  # fmt: skip
    """The pair's expert and its weight. Whatever the logits are, the expert is one of the CHOICES."""
    place = tl.arange(0, SPAN)
    live = place < CHOICES
    logits = tl.load(LOGITS + pair // TOP_K * CHOICES + place, live, 0.0)
    scores = tl.where(live, widen(logits), -float("inf"))
    shares = tl.exp(scores - tl.max(scores, 0))
    shares /= tl.sum(shares, 0)
    if ROUNDING is not None:  # which makes ties. Otherwise the logits have the same order
        shares = as_stored(shares, tl.float16 if ROUNDING == "float16" else tl.bfloat16)
        scores = shares
    IS_NARROW: tl.constexpr = (logits.dtype != tl.float32) if ROUNDING is None else True
    keys, lowest = _sort_keys(scores, place, SPAN, IS_NARROW)
    keys = tl.where(live, keys, lowest)
    best = tl.max(keys, 0)
    own = best
    for choice in tl.static_range(1, TOP_K):
        best = tl.max(tl.where(keys < best, keys, lowest), 0)
        own = tl.where(pair % TOP_K == choice, best, own)
    if RENORMALISED:
        shares /= tl.sum(masked(shares, live & (keys >= best)), 0)
    is_own = live & (keys == own)
    return tl.sum(tl.where(is_own, place, 0), 0).to(tl.int64), tl.sum(masked(shares, is_own), 0)


@triton.jit
def _look_up(INDICES, ROUTING, pair, CHOICES: tl.constexpr):
    """A kernel cannot raise. So an index that is out of range reads the first expert, and has a weight of NaN."""
    index = tl.load(INDICES + pair, cache_modifier=FROM_L2).to(tl.int64)
    index = tl.where(index < 0, index + CHOICES, index)
    is_valid = (index >= 0) & (index < CHOICES)
    weight = widen(tl.load(ROUTING + pair, cache_modifier=FROM_L2))
    return tl.where(is_valid, index, 0), tl.where(is_valid, weight, float("nan"))


@triton.jit(do_not_specialize=["pairs"])
def experts_route(
    LOGITS, INDICES, ROUTING, pairs, CHOICES: tl.constexpr, TOP_K: tl.constexpr, RENORMALISED: tl.constexpr,
    ROUNDING: tl.constexpr, PDL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """A program for each pair. Repeating it in each of the products' took 1.5 us longer on an H200, at one token."""
    if PDL:
        wait_for_earlier()
        let_next_start()
    for turn in range(tiles_per_program(pairs, PERSISTENT)):
        pair = tile_of(turn).to(tl.int64)
        expert, weight = _route(LOGITS, pair, CHOICES, BLOCK, TOP_K, RENORMALISED, ROUNDING)
        tl.store(INDICES + pair, expert)
        tl.store(ROUTING + pair, weight)


@triton.jit
def _clamped(x, LOW: tl.constexpr, HIGH: tl.constexpr):
    """NaN stays."""
    if LOW is not None:
        x = tl.where(x < LOW, LOW, x)
    if HIGH is not None:
        x = tl.where(x > HIGH, HIGH, x)
    return x


@triton.jit
def _tile(
    W, SCALE, ZERO, expert, cols, start, N: tl.constexpr, K: tl.constexpr, W_ROW: tl.constexpr, BLOCKS: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr, BY_COLUMN: tl.constexpr, ZERO_MASKED: tl.constexpr, CODES: tl.constexpr,
    PACKED: tl.constexpr, CODE_OFFSET: tl.constexpr, CODE_FACTOR: tl.constexpr, FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """One step of the weights at W, in fp32."""
    stored = load_weights(W, W_ROW, cols, start, N, K, DEPTH_BLOCK, 1, BY_COLUMN, ZERO_MASKED, PACKED, 1, dtype)
    return widen(
        dequantized(
            stored, SCALE if SCALE is None else SCALE + expert * BLOCKS,
            ZERO if ZERO is None else ZERO + expert * BLOCKS, cols, 0, start, N, K, K, DEPTH_BLOCK, CODES, CODE_OFFSET,
            CODE_FACTOR, FORMAT, BLOCK_ROWS, GROUP, RUN, tl.float32,
        )
    )  # fmt: skip


@triton.jit
def _total(
    acc, SCALE, BIAS, expert, cols, N: tl.constexpr, BLOCKS: tl.constexpr, FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """With its scale and its bias, rounded as the graph's product is."""
    scale = product_scale(SCALE if SCALE is None else SCALE + expert * BLOCKS, cols, N, BLOCK_ROWS, FORMAT)
    bias = 0.0 if BIAS is None else load(BIAS + expert * N + cols, cols < N)
    return rounded_product(tl.sum(acc, 1), scale, BIAS, bias, FORMAT, dtype)


@triton.jit(do_not_specialize=["pairs"])
def experts_decode(
    X, INDICES, ROUTING, W, SCALE, ZERO, BIAS, UP, UP_SCALE, UP_ZERO, UP_BIAS, Y, pairs,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, X_ROW: tl.constexpr, W_STACK: tl.constexpr, W_ROW: tl.constexpr, UP_STACK: tl.constexpr,
    UP_ROW: tl.constexpr, BLOCKS: tl.constexpr, GATE_HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
    ACTIVATION: tl.constexpr, GATE_LOW: tl.constexpr, GATE_HIGH: tl.constexpr, UP_LOW: tl.constexpr,
    UP_HIGH: tl.constexpr, UP_OFFSET: tl.constexpr, PDL: tl.constexpr, DEPTH_BLOCK: tl.constexpr,
    BY_COLUMN: tl.constexpr, ZERO_MASKED: tl.constexpr, CODES: tl.constexpr, PACKED: tl.constexpr,
    CODE_OFFSET: tl.constexpr, CODE_FACTOR: tl.constexpr, FORMAT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """With an ACTIVATION, X has a row for each token, and Y takes each pair's hidden values. UP is W again if that
    has both halves, and None if they are INTERLEAVED.

    Without one it is the down projection of those. Y takes them weighted, in fp32 and by choice, for `linear_join`.

    A weight has N rows of K, and an expert has BLOCKS scales.
    """
    IS_DOWN: tl.constexpr = ACTIVATION is None
    dtype: tl.constexpr = X.dtype.element_ty if IS_DOWN else Y.dtype.element_ty
    STEP: tl.constexpr = BLOCK // 2 if INTERLEAVED else BLOCK  # of the result
    TILES: tl.constexpr = (WIDTH + STEP - 1) // STEP
    GATE_START: tl.constexpr = WIDTH if (UP is not None) & (GATE_HALF == 1) else 0
    UP_START: tl.constexpr = WIDTH if GATE_HALF == 0 else 0
    for turn in range(tiles_per_program(pairs * TILES, PERSISTENT)):
        pair, tile = (tile_of(turn) // TILES).to(tl.int64), tile_of(turn) % TILES
        cols = tile * BLOCK + tl.arange(0, BLOCK)
        # The first launch must wait to learn its experts. It lets the second start only then, so that one need not.
        if PDL & (not IS_DOWN):
            wait_for_earlier()
            let_next_start()
        expert, weight = _look_up(INDICES, ROUTING, pair, CHOICES)
        if CHOICES > EXPERTS:  # in a timing, which has no room for them all
            expert %= EXPERTS
        if PDL & IS_DOWN:
            wait_for_earlier()
            let_next_start()

        row = X + (pair if IS_DOWN else pair // TOP_K) * X_ROW
        acc = zeros(1, BLOCK, DEPTH_BLOCK, 1, CODES, BY_COLUMN)
        up = acc
        for start in range(0, K, DEPTH_BLOCK):
            k = tile_columns(start, DEPTH_BLOCK)
            x = widen(narrow(masked(load(row + k, k < K), k < K), dtype))
            w = _tile(
                W + expert * W_STACK, SCALE, ZERO, expert, GATE_START + cols, start, N, K, W_ROW, BLOCKS, DEPTH_BLOCK,
                BY_COLUMN, ZERO_MASKED, CODES, PACKED, CODE_OFFSET, CODE_FACTOR, FORMAT, BLOCK_ROWS, GROUP, RUN, dtype,
            )  # fmt: skip
            acc = accumulate(acc, x, w, 1, False)
            if UP is not None:
                w = _tile(
                    UP + expert * UP_STACK, UP_SCALE, UP_ZERO, expert, UP_START + cols, start, N, K, UP_ROW, BLOCKS,
                    DEPTH_BLOCK, BY_COLUMN, ZERO_MASKED, CODES, PACKED, CODE_OFFSET, CODE_FACTOR, FORMAT, BLOCK_ROWS,
                    GROUP, RUN, dtype,
                )  # fmt: skip
                up = accumulate(up, x, w, 1, False)

        y = _total(acc, SCALE, BIAS, expert, GATE_START + cols, N, BLOCKS, FORMAT, BLOCK_ROWS, dtype)
        if IS_DOWN:
            y, y_row = y * weight, pair % TOP_K * (pairs // TOP_K) + pair // TOP_K
        else:
            if INTERLEAVED:
                even, odd = tl.split(tl.reshape(y, [STEP, 2]))
                y, factor = (odd, even) if GATE_HALF else (even, odd)
            elif UP is not None:
                factor = _total(up, UP_SCALE, UP_BIAS, expert, UP_START + cols, N, BLOCKS, FORMAT, BLOCK_ROWS, dtype)
            y, _ = activate(_clamped(y, GATE_LOW, GATE_HIGH), ACTIVATION, dtype)
            if INTERLEAVED | (UP is not None):
                y *= _clamped(factor, UP_LOW, UP_HIGH) + UP_OFFSET
            y_row = pair
        col = tile * STEP + tl.arange(0, STEP)
        store(Y + y_row * WIDTH + col, y, col < WIDTH)
