"""Attention of a few new tokens to a cache, with their norm, their rotation and their write to the cache.

A program has one head of the cache. Its rows are all the query heads and tokens that read that head, so each key is
loaded once. The live slots are dealt out among SPLITS programs, whose partial results `attention_join` adds up in a
fixed order. A new token is written by the program that goes on to read its slot, so none waits for another.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.attention.heads import load_gains, load_heads, load_tables, prepare
from vendorfuse.kernels.attention.scores import NEGATIVE_INFINITY, averaged, finite, masked, tanh
from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.common.rows import aligned, load, store, tile_of, tiles_per_program
from vendorfuse.kernels.compat import let_next_start, prefetch_to_l2, wait_for_earlier
from vendorfuse.kernels.linear.gemm import dot


@triton.jit
def _share(FIRST, LAST, at, slots, split, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """The live slots, and this program's part of them. It is within the cache, whatever the two bounds hold."""
    first, last = 0, slots
    if FIRST is not None:
        first = tl.minimum(tl.maximum(tl.load(FIRST + at, volatile=True), 0), slots)
        last = tl.minimum(tl.maximum(tl.load(LAST + at, volatile=True), first), slots)
    size = tl.cdiv(last - first, SPLITS * BLOCK) * BLOCK
    start = tl.minimum(first + split * size, last)
    return first, last, start, tl.minimum(start + size, last)


@triton.jit
def _prefetch(ROWS, stride, start, end, WIDTH: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    """One address for each 64 bytes of 16-bit rows. Those past the end repeat an earlier one."""
    slot = tl.maximum(tl.minimum(start + tl.arange(0, BLOCK), end - 1), 0).to(tl.int64)[:, None]
    prefetch_to_l2(ROWS + slot * stride + tl.minimum(tl.arange(0, (COLUMNS + 31) // 32) * 32, WIDTH - 1)[None, :])


@triton.jit
def _in_dtype(x, dtype: tl.constexpr):
    return x if x.dtype == dtype else narrow(widen(x), dtype)


@triton.jit
def _row_starts(batch, head, token, batch_stride, head_stride, token_stride, BY_ROW: tl.constexpr):
    """One for all the rows, unless they differ."""
    start = batch * batch_stride
    return start + head * head_stride + token * token_stride if BY_ROW else start


@triton.jit
def _load_term(TERM, row_starts, step, slot, end):
    """Of a mask or a bias."""
    term = 0.0
    if TERM is not None:
        term = tl.load(TERM + row_starts + slot.to(tl.int64)[None, :] * step, slot[None, :] < end, 0)
    return term


@triton.jit(do_not_specialize=["programs", "slots", "mask_batch", "mask_head", "mask_token"])
def attention_decode(
    Q, KEYS, VALUES, K, V, POSITION, COS, SIN, Q_W, K_W, MASK, BIAS, SINKS, FIRST, LAST, OUT, PARTS, TOPS, TOTALS,
    programs, slots, q_batch, q_head, q_token, keys_batch, keys_head, keys_slot, values_batch, values_head, values_slot,
    k_batch, k_head, k_token, v_batch, v_head, v_token, position_batch, position_token,
    table_batch, table_token, table_step, mask_batch, mask_head, mask_token, mask_step,
    bias_batch, bias_head, bias_token, bias_step, bounds_batch, out_batch, out_head, out_token,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, FILL: tl.constexpr, INVERTED: tl.constexpr, BIAS_LAST: tl.constexpr,
    MASK_BY_ROW: tl.constexpr, BIAS_BY_ROW: tl.constexpr, CONSECUTIVE: tl.constexpr, WRAPS: tl.constexpr,
    EMPTY_IS_ZERO: tl.constexpr, INTERLEAVED: tl.constexpr, PAIRED: tl.constexpr,
    Q_EPS: tl.constexpr, Q_OFFSET: tl.constexpr, Q_ROUNDS: tl.constexpr, Q_HALF: tl.constexpr,
    K_EPS: tl.constexpr, K_OFFSET: tl.constexpr, K_ROUNDS: tl.constexpr, K_HALF: tl.constexpr,
    ALIGN: tl.constexpr, NEW_ROWS: tl.constexpr, COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """HEADS counts the cache's. FIRST and LAST bound the slots that count, for each sequence.

    A boolean MASK comes with its FILL. With SPLITS, the results are PARTS, TOPS and TOTALS in place of OUT.
    """
    dtype: tl.constexpr = OUT.dtype.element_ty
    ROW_TILES: tl.constexpr = (GROUP * TOKENS + ROWS - 1) // ROWS
    for turn in range(tiles_per_program(programs, PERSISTENT)):
        tile = tile_of(turn)
        split, row_tile = tile % SPLITS, tile // SPLITS % ROW_TILES
        cache_head = (tile // (SPLITS * ROW_TILES) % HEADS).to(tl.int64)
        batch = (tile // (SPLITS * ROW_TILES * HEADS)).to(tl.int64)
        keys_at = KEYS + batch * aligned(keys_batch, ALIGN) + cache_head * aligned(keys_head, ALIGN)
        values_at = VALUES + batch * aligned(values_batch, ALIGN) + cache_head * aligned(values_head, ALIGN)
        keys_step, values_step = aligned(keys_slot, ALIGN), aligned(values_slot, ALIGN)
        if PDL:
            if PREFETCH:  # only a hint, so it does no harm if the bounds or the cache have yet to be written
                _, _, soon, soon_end = _share(FIRST, LAST, batch * bounds_batch, slots, split, SPLITS, BLOCK)
                _prefetch(keys_at, keys_step, soon, soon_end, WIDTH, PREFETCH, COLUMNS)
                _prefetch(values_at, values_step, soon, soon_end, VALUE_WIDTH, PREFETCH, VALUE_COLUMNS)
            wait_for_earlier()
            let_next_start()

        # All the small loads come first, since the compiler moves none over a reduction.
        first, last, start, end = _share(FIRST, LAST, batch * bounds_batch, slots, split, SPLITS, BLOCK)
        cols, value_cols = tl.arange(0, COLUMNS)[None, :], tl.arange(0, VALUE_COLUMNS)[None, :]
        row = (row_tile * ROWS + tl.arange(0, ROWS))[:, None]
        live = row < GROUP * TOKENS
        row = tl.minimum(row, GROUP * TOKENS - 1)
        head, token = cache_head * GROUP + row // TOKENS, row % TOKENS
        q_at = Q + batch * q_batch + head * q_head + token * q_token
        q, q_partner = load_heads(q_at, live, cols, WIDTH, Q_HALF, INTERLEAVED)
        q_gain, q_partner_gain = load_gains(Q_W, cols, WIDTH, Q_HALF, INTERLEAVED)
        q_table = batch * table_batch
        if TOKENS > 1:  # else one row serves all. Ascend has no stride of zero
            q_table += token * table_token
        q_cos, q_sin = load_tables(COS, SIN, q_table, table_step, cols, Q_HALF, INTERLEAVED, PAIRED)
        if K is not None:
            new = tl.arange(0, NEW_ROWS)[:, None]
            is_new = new < TOKENS
            k_at = K + batch * k_batch + cache_head * k_head + new * k_token
            k, k_partner = load_heads(k_at, is_new, cols, WIDTH, K_HALF, INTERLEAVED)
            k_gain, k_partner_gain = load_gains(K_W, cols, WIDTH, K_HALF, INTERLEAVED)
            k_table = batch * table_batch
            if TOKENS > 1:
                k_table += tl.minimum(new, TOKENS - 1) * table_token
            k_cos, k_sin = load_tables(COS, SIN, k_table, table_step, cols, K_HALF, INTERLEAVED, PAIRED)
            v_at = V + batch * v_batch + cache_head * v_head + new * v_token
            v = tl.load(v_at + value_cols, is_new & (value_cols < VALUE_WIDTH), 0.0)

            position = tl.zeros([NEW_ROWS, 1], tl.int64)
            is_written = is_new
            for NEW in tl.static_range(TOKENS):
                given = tl.load(POSITION + batch * position_batch + NEW * position_token).to(tl.int64)
                if CONSECUTIVE:
                    given += NEW
                if WRAPS:
                    given = tl.where(given < 0, given + slots, given)
                is_written &= (new >= NEW) | (position != given)  # of two tokens for one slot, the later stays
                position = tl.where(new == NEW, given, position)
                assert (given >= 0) & (given < slots), "a position is outside the cache"
            is_dead = ((position < first) | (position >= last)) & (position >= 0) & (position < slots)
            is_written &= ((position >= start) & (position < end)) | (is_dead & (tile % (SPLITS * ROW_TILES) == 0))

        mask_at = _row_starts(batch, head, token, mask_batch, mask_head, mask_token, MASK_BY_ROW)
        bias_at = _row_starts(batch, head, token, bias_batch, bias_head, bias_token, BIAS_BY_ROW)
        mask = _load_term(MASK, mask_at, mask_step, start + tl.arange(0, BLOCK), end)
        bias = _load_term(BIAS, bias_at, bias_step, start + tl.arange(0, BLOCK), end)
        top, total = tl.full([ROWS, 1], NEGATIVE_INFINITY, tl.float32), tl.zeros([ROWS, 1], tl.float32)
        if SINKS is not None:  # a key with no value
            top = tl.where(split == 0, widen(tl.load(SINKS + head)), top)
            total = tl.where(top == NEGATIVE_INFINITY, 0.0, 1.0)

        if K is not None:
            k = prepare(
                k, k_partner, K_W, k_gain, k_partner_gain, k_cos, k_sin, cols,
                WIDTH, K_EPS, K_OFFSET, K_ROUNDS, K_HALF, INTERLEAVED,
            )  # fmt: skip
            store(keys_at + position * keys_step + cols, k, is_written & (cols < WIDTH))
            store(values_at + position * values_step + value_cols, widen(v), is_written & (value_cols < VALUE_WIDTH))
        q = prepare(
            q, q_partner, Q_W, q_gain, q_partner_gain, q_cos, q_sin, cols,
            WIDTH, Q_EPS, Q_OFFSET, Q_ROUNDS, Q_HALF, INTERLEAVED,
        )  # fmt: skip
        q = narrow(q, dtype)
        if K is not None:
            tl.debug_barrier()  # other threads read what these have written

        acc = tl.zeros([ROWS, VALUE_COLUMNS], tl.float32)
        for block_start in range(start, end, BLOCK):
            slot = block_start + tl.arange(0, BLOCK)
            at, is_slot = slot.to(tl.int64)[:, None], slot[:, None] < end
            keys = tl.load(keys_at + at * keys_step + cols, is_slot & (cols < WIDTH), 0.0)
            values = tl.load(values_at + at * values_step + value_cols, is_slot & (value_cols < VALUE_WIDTH), 0.0)
            # A step ahead, since the compiler pipelines only the loads that feed a product.
            next_mask = _load_term(MASK, mask_at, mask_step, slot + BLOCK, end)
            next_bias = _load_term(BIAS, bias_at, bias_step, slot + BLOCK, end)

            scores = dot(q, tl.trans(_in_dtype(keys, dtype)), tl.zeros([ROWS, BLOCK], tl.float32), False) * SCALE
            if CAP is not None:
                scores = tanh(scores) * CAP
            scores = masked(scores, MASK, mask, BIAS, bias, FILL, INVERTED, BIAS_LAST)
            scores = tl.where(slot[None, :] < end, scores, NEGATIVE_INFINITY)
            new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
            weights, decay = tl.exp(scores - finite(new_top)), tl.exp(top - finite(new_top))
            total = total * decay + tl.sum(weights, 1)[:, None]
            acc = dot(narrow(weights, dtype), _in_dtype(values, dtype), acc * decay, False)
            top, mask, bias = new_top, next_mask, next_bias

        is_result = live & (value_cols < VALUE_WIDTH)
        if SPLITS == 1:
            out_at = OUT + batch * out_batch + head * out_head + token * out_token
            store(out_at + value_cols, averaged(acc, total, EMPTY_IS_ZERO), is_result)
        else:
            part = ((batch * HEADS * GROUP + head) * TOKENS + token) * SPLITS + split
            tl.store(PARTS + part * VALUE_WIDTH + value_cols, acc, is_result)
            tl.store(TOPS + part, top, live)
            tl.store(TOTALS + part, total, live)


@triton.jit(do_not_specialize=["programs"])
def attention_join(
    PARTS, TOPS, TOTALS, OUT, programs, out_batch, out_head, out_token,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, VALUE_WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    EMPTY_IS_ZERO: tl.constexpr, PDL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """A program has some columns of one query, and a row for each split. HEADS counts the queries'."""
    COLUMN_TILES: tl.constexpr = (VALUE_WIDTH + BLOCK - 1) // BLOCK
    if PDL:
        let_next_start()  # early: all before `attention_decode` has ended, which is what a prefetch counts on
        wait_for_earlier()
    for turn in range(tiles_per_program(programs, PERSISTENT)):
        query = (tile_of(turn) // COLUMN_TILES).to(tl.int64)
        split, cols = tl.arange(0, ROWS)[:, None], tile_of(turn) % COLUMN_TILES * BLOCK + tl.arange(0, BLOCK)
        part = query * SPLITS + split
        tops = tl.load(TOPS + part, split < SPLITS, NEGATIVE_INFINITY)
        totals = load(TOTALS + part, split < SPLITS)
        parts = load(PARTS + part * VALUE_WIDTH + cols[None, :], (split < SPLITS) & (cols[None, :] < VALUE_WIDTH))
        shares = tl.exp(tops - finite(tl.max(tops, 0))[None, :])
        result = averaged(tl.sum(parts * shares, 0), tl.sum(totals * shares, 0), EMPTY_IS_ZERO)
        out_at = query // (HEADS * TOKENS) * out_batch + query // TOKENS % HEADS * out_head + query % TOKENS * out_token
        store(OUT + out_at + cols, result, cols < VALUE_WIDTH)
