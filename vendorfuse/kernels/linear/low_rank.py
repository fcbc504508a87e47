"""A large matrix times a narrow one, as in a low-rank adapter. The time goes into reading the first."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rows import store, tile_of, tiles_per_program
from vendorfuse.kernels.linear.gemm import dot, load_operand


@triton.jit
def low_rank_product(
    X, NARROW, Y, M, K, x_row, x_step, narrow_term, narrow_step, narrow_column,
    RANK: tl.constexpr, TERMS: tl.constexpr, PARTS: tl.constexpr, SCALE: tl.constexpr, ZERO_MASKED: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """SCALE * X @ NARROW, for X of M x K. Y is PARTS x M x RANK, and takes the sums over each part of K.

    NARROW is TERMS x K x RANK. Three terms add up to a float32 matrix, the largest first.
    """
    BLOCKS: tl.constexpr = (RANK + BLOCK - 1) // BLOCK
    length = tl.cdiv(K, PARTS * DEPTH_BLOCK) * DEPTH_BLOCK
    for turn in range(tiles_per_program(tl.cdiv(M, ROWS) * BLOCKS * PARTS, PERSISTENT)):
        tile, part = tile_of(turn) // PARTS, tile_of(turn) % PARTS
        row = (tile // BLOCKS * ROWS + tl.arange(0, ROWS))[:, None]
        col = (tile % BLOCKS * BLOCK + tl.arange(0, BLOCK))[None, :]
        acc = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, length, DEPTH_BLOCK):
            k = part * length + start + tl.arange(0, DEPTH_BLOCK)
            x_at = row.to(tl.int64) * x_row + k.to(tl.int64)[None, :] * x_step
            x = load_operand(X + x_at, (row < M) & (k < K)[None, :], ZERO_MASKED)
            first = NARROW + k.to(tl.int64)[:, None] * narrow_step + col.to(tl.int64) * narrow_column
            mask = (k < K)[:, None] & (col < RANK)
            if TERMS == 1:
                acc = dot(x, load_operand(first, mask, ZERO_MASKED), acc, False)
            else:
                # The tensor cores truncate as they add, so each step starts from zero.
                rest = dot(x, load_operand(first + 2 * narrow_term, mask, ZERO_MASKED), tl.zeros_like(acc), False)
                rest = dot(x, load_operand(first + narrow_term, mask, ZERO_MASKED), rest, False)
                rest = tl.where(tl.abs(rest) < float("inf"), rest, 0.0)  # an infinite x has the first term's sign
                acc += dot(x, load_operand(first, mask, ZERO_MASKED), rest, False)
        store(Y + (part.to(tl.int64) * M + row) * RANK + col, acc * SCALE, (row < M) & (col < RANK))
