"""The gradients of `forward.py`. One kernel has blocks of queries and one has blocks of keys, so no sum is atomic."""

import triton
import triton.language as tl

from vendorfuse.kernels.attention.forward import SIZES
from vendorfuse.kernels.attention.scores import NEGATIVE_INFINITY
from vendorfuse.kernels.attention.tiles import (
    LOG2_E,
    allowed,
    at_head,
    capped,
    load_block,
    load_rows,
    load_term,
    padded,
    place,
    place_queries,
    store_rows,
    term_offsets,
    tile_range,
    with_mask,
)
from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.common.rows import store
from vendorfuse.kernels.linear.gemm import dot

ALL_THE_WEIGHT = tl.constexpr(1 - 2.0**-18)  # but for the rounding of the exponential's argument


@triton.jit
def _add_product(acc, wide, block, IN_TWO_PARTS: tl.constexpr):
    """Of a tile in fp32 and a block. With two parts, the tile keeps what rounding would take from it."""
    rounded = narrow(wide, block.dtype)
    if IN_TWO_PARTS:
        acc = dot(narrow(wide - widen(rounded), block.dtype), block, acc, False)
    return dot(rounded, block, acc, False)


@triton.jit
def _of_scores(weights, dweights, delta, is_partial):
    """A row with one key has no gradient, where the two sums would only nearly cancel."""
    if is_partial:
        weights = tl.where(weights > ALL_THE_WEIGHT, 0.0, weights)
    return weights * (dweights - delta)


@triton.jit
def _of_product(
    dscores, unmasked, is_partial, mask, LIVE, live_at, RUNS, runs_at, token, slot, tokens, slots,
    CAP: tl.constexpr, INVERTED: tl.constexpr, REPLACES: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """The gradient of q @ keys.T, but for the scale and the cap's height."""
    if REPLACES:
        if is_partial:
            is_kept = allowed(mask, LIVE, live_at, RUNS, runs_at, token, slot, tokens, slots, INVERTED, TRANSPOSED)
            dscores = tl.where(is_kept, dscores, 0.0)
    if CAP is not None:
        dscores *= 1 - unmasked * unmasked * (1 / (CAP * CAP))
    return dscores


@triton.jit(do_not_specialize=SIZES)
def attention_backward(
    Q, KEYS, VALUES, MASK, BIAS, RUNS, LIVE, SHIFTS, KEY_TILES, VALUE_TILES,
    OUT, REST, LSE, DOUT, DELTA, DQ, DSCORES, tokens, slots,
    q_batch, q_head, q_token, keys_batch, keys_head, keys_slot, values_batch, values_head, values_slot,
    mask_batch, mask_head, mask_token, bias_batch, bias_head, bias_token, summary_batch, summary_head,
    out_batch, out_head, out_token, dout_batch, dout_head, dout_token, dq_batch, dq_head, dq_token,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, UNIT: tl.constexpr, FILL: tl.constexpr, INVERTED: tl.constexpr,
    BIAS_LAST: tl.constexpr, ADDED: tl.constexpr, REPLACES: tl.constexpr, IN_TWO_PARTS: tl.constexpr,
    ALIGN: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes DQ, and DELTA, which is each row's sum of OUT * DOUT. DSCORES is the gradient of the softmax's input."""
    batch, head, first_token, own, token = place_queries(tokens, HEADS * GROUP, ROWS)
    row = (batch * HEADS * GROUP + head) * tokens + token
    mask_at, bias_at, runs_at, live_at = term_offsets(
        batch, head, tokens, slots, mask_batch, mask_head, bias_batch, bias_head, summary_batch, summary_head
    )
    cache_head = head // GROUP
    keys_at = at_head(KEYS, batch, cache_head, keys_batch, keys_head, ALIGN)
    values_at = at_head(VALUES, batch, cache_head, values_batch, values_head, ALIGN)

    q = load_rows(at_head(Q, batch, head, q_batch, q_head, ALIGN), q_token, first_token, tokens, WIDTH, ROWS, ALIGN)
    out_at = at_head(0, batch, head, out_batch, out_head, ALIGN)
    out = widen(load_rows(OUT + out_at, out_token, first_token, tokens, VALUE_WIDTH, ROWS, ALIGN))
    out += widen(load_rows(REST + out_at, out_token, first_token, tokens, VALUE_WIDTH, ROWS, ALIGN))
    dout_at = at_head(DOUT, batch, head, dout_batch, dout_head, ALIGN)
    dout = load_rows(dout_at, dout_token, first_token, tokens, VALUE_WIDTH, ROWS, ALIGN)
    lse = tl.load(LSE + row)[:, None]
    start, end, whole_start, whole_end = tile_range(RUNS, runs_at, own, tokens, slots, BLOCK)
    if DSCORES is not None:
        start, end = 0, slots
    delta = tl.sum(out * widen(dout), 1)
    tl.store(DELTA + row, delta, own < tokens)

    dq, zeros = tl.zeros(q.shape, tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for first_slot in tl.range(start, end, BLOCK, num_stages=STAGES):
        slot = tl.multiple_of(first_slot, BLOCK) + tl.arange(0, BLOCK)
        is_partial = (first_slot < whole_start) | (first_slot + BLOCK > whole_end)
        keys = load_block(KEY_TILES, keys_at, keys_slot, batch, cache_head, first_slot, slots, WIDTH, BLOCK, ALIGN)
        values = load_block(
            VALUE_TILES, values_at, values_slot, batch, cache_head, first_slot, slots, VALUE_WIDTH, BLOCK, ALIGN
        )
        mask = load_term(MASK, mask_at, mask_token, token, slot, slots, is_partial, False)
        bias = load_term(BIAS, bias_at, bias_token, token, slot, slots, True, False)

        product, dweights = dot(q, tl.trans(keys), zeros, False), dot(dout, tl.trans(values), zeros, False)
        unmasked = capped(product, SCALE, CAP, UNIT)
        scores = with_mask(
            unmasked, is_partial, MASK, mask, BIAS, bias, LIVE, live_at, RUNS, runs_at, SHIFTS, token, slot, tokens,
            slots, UNIT, FILL, INVERTED, BIAS_LAST, ADDED, False,
        )  # fmt: skip
        dscores = _of_scores(tl.exp2(scores * (UNIT * LOG2_E) - lse), dweights, delta[:, None], is_partial)
        if DSCORES is not None:
            length = padded(slots)
            is_score = (own < tokens)[:, None] & (slot < length)[None, :]
            store(DSCORES + row[:, None] * length + slot[None, :], dscores, is_score)
        dproduct = _of_product(
            dscores, unmasked, is_partial, mask, LIVE, live_at, RUNS, runs_at, token, slot, tokens, slots,
            CAP, INVERTED, REPLACES, False,
        )  # fmt: skip
        dq = _add_product(dq, dproduct, keys, IN_TWO_PARTS)

    dq *= SCALE if CAP is None else SCALE * CAP
    store_rows(
        at_head(DQ, batch, head, dq_batch, dq_head, ALIGN), dq, dq_token, first_token, tokens, WIDTH, ROWS, ALIGN
    )


@triton.jit(do_not_specialize=SIZES)
def attention_backward_keys(
    Q, KEYS, VALUES, MASK, BIAS, RUNS, LIVE, SHIFTS, Q_TILES, DOUT_TILES,
    KEY_RUNS, LSE, DOUT, DELTA, DKEYS, DVALUES, tokens, slots,
    q_batch, q_head, q_token, keys_batch, keys_head, keys_slot, values_batch, values_head, values_slot,
    mask_batch, mask_head, mask_token, bias_batch, bias_head, bias_token, summary_batch, summary_head,
    dout_batch, dout_head, dout_token, dkeys_batch, dkeys_head, dkeys_slot, dvalues_batch, dvalues_head, dvalues_slot,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, UNIT: tl.constexpr, FILL: tl.constexpr, INVERTED: tl.constexpr,
    BIAS_LAST: tl.constexpr, ADDED: tl.constexpr, REPLACES: tl.constexpr, IN_TWO_PARTS: tl.constexpr,
    PARTS: tl.constexpr, ALIGN: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Its tiles are transposed: ROWS keys by BLOCK queries. A group's heads are summed into PARTS heads of DKEYS."""
    batch, part, block = place(tl.cdiv(slots, ROWS), HEADS * PARTS)
    first_slot = block * ROWS
    slot = first_slot + tl.arange(0, ROWS)
    keys_at = at_head(KEYS, batch, part // PARTS, keys_batch, keys_head, ALIGN)
    keys = load_rows(keys_at, keys_slot, first_slot, slots, WIDTH, ROWS, ALIGN)
    values_at = at_head(VALUES, batch, part // PARTS, values_batch, values_head, ALIGN)
    values = load_rows(values_at, values_slot, first_slot, slots, VALUE_WIDTH, ROWS, ALIGN)

    dkeys, dvalues = tl.zeros(keys.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    zeros = tl.zeros([ROWS, BLOCK], tl.float32)
    for member in range(GROUP // PARTS):
        head = part * (GROUP // PARTS) + member
        mask_at, bias_at, runs_at, live_at = term_offsets(
            batch, head, tokens, slots, mask_batch, mask_head, bias_batch, bias_head, summary_batch, summary_head
        )
        q_at = at_head(Q, batch, head, q_batch, q_head, ALIGN)
        dout_at = at_head(DOUT, batch, head, dout_batch, dout_head, ALIGN)
        rows_at = (batch * HEADS * GROUP + head) * tokens
        start, end, whole_start, whole_end = tile_range(KEY_RUNS, live_at * 3, slot, slots, tokens, BLOCK)

        for first_token in tl.range(start, end, BLOCK, num_stages=STAGES):
            other = first_token + tl.arange(0, BLOCK)
            token = tl.minimum(other, tokens - 1)
            is_partial = (first_token < whole_start) | (first_token + BLOCK > whole_end)
            q = load_block(Q_TILES, q_at, q_token, batch, head, first_token, tokens, WIDTH, BLOCK, ALIGN)
            dout = load_block(
                DOUT_TILES, dout_at, dout_token, batch, head, first_token, tokens, VALUE_WIDTH, BLOCK, ALIGN
            )
            lse = tl.load(LSE + rows_at + other, other < tokens, -NEGATIVE_INFINITY)
            delta = tl.load(DELTA + rows_at + other, other < tokens, 0.0)
            mask = load_term(MASK, mask_at, mask_token, token, slot, slots, is_partial, True)
            bias = load_term(BIAS, bias_at, bias_token, token, slot, slots, True, True)

            product, dweights = dot(keys, tl.trans(q), zeros, False), dot(values, tl.trans(dout), zeros, False)
            unmasked = capped(product, SCALE, CAP, UNIT)
            scores = with_mask(
                unmasked, is_partial, MASK, mask, BIAS, bias, LIVE, live_at, RUNS, runs_at, SHIFTS, token, slot, tokens,
                slots, UNIT, FILL, INVERTED, BIAS_LAST, ADDED, True,
            )  # fmt: skip
            weights = tl.exp2(scores * (UNIT * LOG2_E) - lse[None, :])
            dscores = _of_scores(weights, dweights, delta[None, :], is_partial)
            dproduct = _of_product(
                dscores, unmasked, is_partial, mask, LIVE, live_at, RUNS, runs_at, token, slot, tokens, slots,
                CAP, INVERTED, REPLACES, True,
            )  # fmt: skip
            dvalues = _add_product(dvalues, weights, dout, IN_TWO_PARTS)
            dkeys = _add_product(dkeys, dproduct, q, IN_TWO_PARTS)

    dkeys *= SCALE if CAP is None else SCALE * CAP
    dkeys_at = at_head(DKEYS, batch, part, dkeys_batch, dkeys_head, ALIGN)
    store_rows(dkeys_at, dkeys, dkeys_slot, first_slot, slots, WIDTH, ROWS, ALIGN)
    dvalues_at = at_head(DVALUES, batch, part, dvalues_batch, dvalues_head, ALIGN)
    store_rows(dvalues_at, dvalues, dvalues_slot, first_slot, slots, VALUE_WIDTH, ROWS, ALIGN)
