"""What the forward and the backward of many queries share: which tiles of scores to visit, and the scores of one.

A mask's summary has three numbers for each query, and three for each key: the first position that counts, the one
after the last, and how many of those the mask leaves as they are. A tile outside all of a program's runs is skipped. A
tile inside them all needs no mask. The others are partial.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.attention.scores import NEGATIVE_INFINITY, tanh
from vendorfuse.kernels.common.rounding import widen
from vendorfuse.kernels.common.rows import aligned, store

LOG2_E = tl.constexpr(1.4426950408889634)
TERM_ALIGN = tl.constexpr(16)
HEADS_AT_ONCE = tl.constexpr(32)  # their keys stay in L2, and there are enough of them to even out the last wave


@triton.jit
def place(blocks, HEADS: tl.constexpr):
    """This program's sequence, head and block. Block 0 of several heads comes first, then block 1, and so on."""
    first_head = tl.program_id(0) // (HEADS_AT_ONCE * blocks) * HEADS_AT_ONCE
    heads = tl.minimum(tl.num_programs(0) // blocks - first_head, HEADS_AT_ONCE)
    turn = tl.program_id(0) - first_head * blocks
    head = (first_head + turn % heads).to(tl.int64)
    return head // HEADS, head % HEADS, turn // heads


@triton.jit
def place_queries(tokens, HEADS: tl.constexpr, ROWS: tl.constexpr):
    """This program's sequence, head and first query; its queries; and those again, with none past the last token."""
    blocks = tl.cdiv(tokens, ROWS)
    batch, head, block = place(blocks, HEADS)
    first_token = (blocks - 1 - block) * ROWS  # under a causal mask the last have the most work
    own = first_token + tl.arange(0, ROWS)
    return batch, head, first_token, own, tl.minimum(own, tokens - 1)


@triton.jit
def term_offsets(batch, head, tokens, slots, mask_batch, mask_head, bias_batch, bias_head, summary_batch, summary_head):
    """Where one head starts in the mask, in the bias, and in the summary's RUNS and LIVE."""
    summary = batch * summary_batch + head * summary_head
    runs_at, live_at = summary * tokens * 3, summary * slots
    return batch * mask_batch + head * mask_head, batch * bias_batch + head * bias_head, runs_at, live_at


@triton.jit
def load_shifts(SHIFTS, runs_at, token):
    return tl.load(SHIFTS + runs_at // 3 + token)


@triton.jit
def at_head(TENSOR, batch, head, batch_stride, head_stride, ALIGN: tl.constexpr):
    return TENSOR + batch * aligned(batch_stride, ALIGN) + head * aligned(head_stride, ALIGN)


@triton.jit
def _rows(AT, stride, start, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, ALIGN: tl.constexpr):
    COLUMNS: tl.constexpr = max(triton.next_power_of_2(WIDTH), 16)
    row, cols, step = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], aligned(stride, ALIGN)
    inside = row < count - start
    if COLUMNS != WIDTH:
        inside &= cols < WIDTH
    return AT + tl.cast(start, tl.int64) * step + (row * step + cols), inside


@triton.jit
def load_rows(AT, stride, start, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, ALIGN: tl.constexpr):
    """Of one head. They are zero past its `count` rows and its WIDTH."""
    pointers, inside = _rows(AT, stride, start, count, WIDTH, ROWS, ALIGN)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def load_block(
    TILES, AT, stride, batch, head, start, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, ALIGN: tl.constexpr
):
    """`load_rows`, through TMA if there is a descriptor of TILES."""
    if TILES is None:
        block = load_rows(AT, stride, start, count, WIDTH, ROWS, ALIGN)
    else:
        block = TILES.load([batch.to(tl.int32), head.to(tl.int32), start, 0])
        block = block.reshape(ROWS, block.shape[3])
    return block


@triton.jit
def store_rows(AT, values, stride, start, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, ALIGN: tl.constexpr):
    pointers, inside = _rows(AT, stride, start, count, WIDTH, ROWS, ALIGN)
    store(pointers, values, inside)


@triton.jit
def tile_range(RUNS, runs_at, own, own_count, other_count, BLOCK: tl.constexpr):
    """For the queries or the keys `own`: where their tiles start and end, and where the whole ones do."""
    start, end, whole_start, whole_end = 0, other_count, 0, other_count
    if RUNS is not None:
        at = RUNS + runs_at + tl.minimum(own, own_count - 1)
        first, last, unmasked = tl.load(at), tl.load(at + own_count), tl.load(at + 2 * own_count)
        start, end = tl.min(first) // BLOCK * BLOCK, tl.max(last)
        whole_start, whole_end = tl.max(tl.where(unmasked == last - first, first, other_count)), tl.min(last)
    return tl.multiple_of(start, BLOCK) if RUNS is not None else 0, end, whole_start, whole_end


@triton.jit
def per_query(vector, TRANSPOSED: tl.constexpr):
    """Such numbers are loaded as a vector. As a column of the tile, each thread would fetch them many times."""
    return vector[None, :] if TRANSPOSED else vector[:, None]


@triton.jit
def per_key(vector, TRANSPOSED: tl.constexpr):
    return vector[:, None] if TRANSPOSED else vector[None, :]


@triton.jit
def padded(slots):
    """The length of a row of a mask or a bias."""
    return tl.cdiv(slots, TERM_ALIGN) * TERM_ALIGN


@triton.jit
def load_term(TERM, term_at, token_stride, token, slot, slots, is_needed, TRANSPOSED: tl.constexpr):
    """A tile of a mask or a bias."""
    term = 0.0
    if TERM is not None:
        row_at = per_query(token, TRANSPOSED).to(tl.int64) * aligned(token_stride, TERM_ALIGN)
        key = per_key(slot, TRANSPOSED)
        term = tl.load(TERM + aligned(term_at, TERM_ALIGN) + row_at + key, (key < padded(slots)) & is_needed, 0)
    return term


@triton.jit
def allowed(
    mask, LIVE, live_at, RUNS, runs_at, token, slot, tokens, slots, INVERTED: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """For a boolean mask. With LIVE, which has the keys that any query sees, it follows from the runs."""
    if LIVE is not None:
        at = RUNS + runs_at + token
        first, last, unmasked = tl.load(at), tl.load(at + tokens), tl.load(at + 2 * tokens)
        key = per_key(tl.where(tl.load(LIVE + live_at + slot, slot < slots, 0), slot, -1), TRANSPOSED)
        result = (key >= per_query(first, TRANSPOSED)) & (key < per_query(tl.where(unmasked == 0, 0, last), TRANSPOSED))
    else:
        result = (~mask if INVERTED else mask) & per_key(slot < slots, TRANSPOSED)
    return result


@triton.jit
def capped(product, SCALE: tl.constexpr, CAP: tl.constexpr, UNIT: tl.constexpr):
    """The scores before any mask, in multiples of UNIT. If that is the scale, it costs no multiplication."""
    if CAP is not None:
        product = tanh(product * SCALE) * CAP
    elif UNIT != SCALE:
        product *= SCALE
    return product


@triton.jit
def with_mask(
    scores, is_partial, MASK, mask, BIAS, bias, LIVE, live_at, RUNS, runs_at, SHIFTS, token, slot, tokens, slots,
    UNIT: tl.constexpr, FILL: tl.constexpr, INVERTED: tl.constexpr, BIAS_LAST: tl.constexpr, ADDED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """SHIFTS brings a row that is masked throughout back to zero, so that its exponentials and their sum stay exact."""
    result = scores if BIAS is None else scores + widen(bias)
    if is_partial:
        term = mask
        if FILL is not None:
            term = allowed(mask, LIVE, live_at, RUNS, runs_at, token, slot, tokens, slots, INVERTED, TRANSPOSED)
        if SHIFTS is None:
            if FILL is not None:
                result = tl.where(term, result, FILL)
        else:
            if ADDED:
                result = tl.where(term, result * UNIT, scores * UNIT + FILL)
            elif FILL is not None:
                result = tl.where(term, result * UNIT, FILL + widen(bias) if BIAS_LAST else FILL)
            elif MASK is not None:
                result = result * UNIT + widen(term)
            result = (result - per_query(load_shifts(SHIFTS, runs_at, token), TRANSPOSED)) * (1 / UNIT)
        if FILL != NEGATIVE_INFINITY:
            result = tl.where(per_key(slot < slots, TRANSPOSED), result, NEGATIVE_INFINITY)
    return result
