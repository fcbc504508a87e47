"""Attention of many queries, in the manner of FlashAttention 2. A program has a block of one head's queries."""

import triton
import triton.language as tl

from vendorfuse.kernels.attention.scores import NEGATIVE_INFINITY, finite
from vendorfuse.kernels.attention.tiles import (
    LOG2_E,
    at_head,
    capped,
    load_block,
    load_rows,
    load_shifts,
    load_term,
    place_queries,
    store_rows,
    term_offsets,
    tile_range,
    with_mask,
)
from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.linear.gemm import dot

# They change with the length, and a build for each remainder would stall a model with dynamic shapes.
SIZES = [
    "tokens", "slots", "mask_batch", "mask_head", "mask_token", "bias_batch", "bias_head", "bias_token",
    "summary_batch", "summary_head",
]  # fmt: skip


@triton.jit(do_not_specialize=SIZES)
def attention_forward(
    Q, KEYS, VALUES, MASK, BIAS, RUNS, LIVE, SHIFTS, KEY_TILES, VALUE_TILES, SINKS, OUT, REST, LSE, tokens, slots,
    q_batch, q_head, q_token, keys_batch, keys_head, keys_slot, values_batch, values_head, values_slot,
    mask_batch, mask_head, mask_token, bias_batch, bias_head, bias_token, summary_batch, summary_head,
    out_batch, out_head, out_token,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, UNIT: tl.constexpr, FILL: tl.constexpr, INVERTED: tl.constexpr,
    BIAS_LAST: tl.constexpr, ADDED: tl.constexpr, EMPTY_IS_ZERO: tl.constexpr,
    ALIGN: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """HEADS counts the keys'.

    For the backward, LSE is the base-2 logarithm of each row's sum, and REST is what rounding takes from OUT. Without
    that, a query with few keys would have a less exact gradient than a softmax gives it.
    """
    dtype: tl.constexpr = Q.dtype.element_ty
    batch, head, first_token, own, token = place_queries(tokens, HEADS * GROUP, ROWS)
    mask_at, bias_at, runs_at, live_at = term_offsets(
        batch, head, tokens, slots, mask_batch, mask_head, bias_batch, bias_head, summary_batch, summary_head
    )
    cache_head = head // GROUP
    keys_at = at_head(KEYS, batch, cache_head, keys_batch, keys_head, ALIGN)
    values_at = at_head(VALUES, batch, cache_head, values_batch, values_head, ALIGN)

    q = load_rows(at_head(Q, batch, head, q_batch, q_head, ALIGN), q_token, first_token, tokens, WIDTH, ROWS, ALIGN)
    start, end, whole_start, whole_end = tile_range(RUNS, runs_at, own, tokens, slots, BLOCK)
    top, total = tl.full([ROWS, 1], NEGATIVE_INFINITY, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    if SINKS is not None:  # a key with no value
        top = tl.zeros([ROWS, 1], tl.float32) + widen(tl.load(SINKS + head))
        if SHIFTS is not None:
            top -= load_shifts(SHIFTS, runs_at, token)[:, None]
        top = tl.where(top > 1e38, 1e38, top) * LOG2_E
        total = tl.where(top == NEGATIVE_INFINITY, 0.0, 1.0)

    # At a width of 64 it saves an H100 12%. At 128, the ones would leave no shared memory for a second program.
    SUMS_BY_PRODUCT: tl.constexpr = LSE is not None and max(WIDTH, VALUE_WIDTH) <= 64
    if SUMS_BY_PRODUCT:
        total += tl.zeros([ROWS, 16], tl.float32)
    acc = tl.zeros([ROWS, max(triton.next_power_of_2(VALUE_WIDTH), 16)], tl.float32)
    for first_slot in tl.range(start, end, BLOCK, num_stages=STAGES):
        slot = tl.multiple_of(first_slot, BLOCK) + tl.arange(0, BLOCK)
        is_partial = (first_slot < whole_start) | (first_slot + BLOCK > whole_end)
        keys = load_block(KEY_TILES, keys_at, keys_slot, batch, cache_head, first_slot, slots, WIDTH, BLOCK, ALIGN)
        values = load_block(
            VALUE_TILES, values_at, values_slot, batch, cache_head, first_slot, slots, VALUE_WIDTH, BLOCK, ALIGN
        )
        mask = load_term(MASK, mask_at, mask_token, token, slot, slots, is_partial, False)
        bias = load_term(BIAS, bias_at, bias_token, token, slot, slots, True, False)

        scores = capped(dot(q, tl.trans(keys), tl.zeros([ROWS, BLOCK], tl.float32), False), SCALE, CAP, UNIT)
        scores = with_mask(
            scores, is_partial, MASK, mask, BIAS, bias, LIVE, live_at, RUNS, runs_at, SHIFTS, token, slot, tokens,
            slots, UNIT, FILL, INVERTED, BIAS_LAST, ADDED, False,
        )  # fmt: skip
        new_top = tl.maximum(top, tl.max(scores, 1)[:, None] * (UNIT * LOG2_E))
        weights, decay = tl.exp2(scores * (UNIT * LOG2_E) - finite(new_top)), tl.exp2(top - finite(new_top))
        rounded = narrow(weights, dtype)
        # The backward subtracts a weighted mean, so for it the weights must add up to one as they are rounded.
        if SUMS_BY_PRODUCT:
            total = dot(rounded, narrow(tl.full([BLOCK, 16], 1.0, tl.float32), dtype), total * decay, False)
        else:
            total = total * decay + tl.sum(weights if LSE is None else widen(rounded), 1)[:, None]
        acc = dot(rounded, values, acc * decay, False)
        top = new_top
    if SUMS_BY_PRODUCT:
        total = tl.max(total, 1)[:, None]

    lse, share = top + tl.log2(total), 1 / total
    if EMPTY_IS_ZERO:
        lse, share = tl.where(total == 0, -NEGATIVE_INFINITY, lse), tl.where(total == 0, 0.0, share)
    out, out_at = acc * share, at_head(0, batch, head, out_batch, out_head, ALIGN)
    store_rows(OUT + out_at, out, out_token, first_token, tokens, VALUE_WIDTH, ROWS, ALIGN)
    if LSE is not None:
        rest = out - widen(narrow(out, dtype))
        store_rows(REST + out_at, rest, out_token, first_token, tokens, VALUE_WIDTH, ROWS, ALIGN)
        tl.store(LSE + (batch * HEADS * GROUP + head) * tokens + own[:, None], lse, own[:, None] < tokens)
