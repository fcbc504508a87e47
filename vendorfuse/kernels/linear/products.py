"""The sums of a decode linear's product, from zero to the value that the graph would store."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.common.rows import tile_columns
from vendorfuse.kernels.linear.epilogue import as_stored
from vendorfuse.kernels.linear.gemm import dot, load_operand
from vendorfuse.kernels.linear.weights import SCALES_PRODUCT, VECTOR, load_blocks


@triton.jit
def zeros(
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH_BLOCK: tl.constexpr, SPLITS: tl.constexpr, CODES: tl.constexpr,
    BY_COLUMN: tl.constexpr,
):  # fmt: skip
    """A tile of codes is large, so a thread adds up its own neighbours at each step to save registers."""
    if SPLITS > 1:
        acc = tl.zeros([SPLITS, BLOCK, ROWS], tl.float32)
    elif ROWS > 1:
        acc = tl.zeros([BLOCK, ROWS], tl.float32)
    elif CODES is None or (VECTOR >= DEPTH_BLOCK or BY_COLUMN):
        acc = tl.zeros([BLOCK, DEPTH_BLOCK], tl.float32)
    else:
        acc = tl.zeros([BLOCK, DEPTH_BLOCK // VECTOR], tl.float32)
    return acc


@triton.jit
def accumulate(acc, x, w, SPLITS: tl.constexpr, TF32: tl.constexpr):
    """One row keeps a sum for each column of the step. More go on the tensor cores' shorter side, the second.

    Warps would all repeat so small a product, so with SPLITS each takes a part of the step.
    """
    if x.shape[0] == 1:
        terms = widen(w) * widen(x)
        if acc.shape[1] < terms.shape[1]:
            terms = tl.sum(tl.reshape(terms, [acc.shape[0], acc.shape[1], VECTOR]), 2)
        acc += terms
    else:
        if SPLITS > 1:
            columns = tl.permute(tl.reshape(x, [x.shape[0], SPLITS, x.shape[1] // SPLITS]), (1, 2, 0))
        else:
            columns = tl.trans(x)
        if False if TF32 else w.dtype == tl.float32:
            # One long chain of sums loses more bits than the BLAS does. Triton would fold an add back into the chain.
            acc -= dot(w, -columns, tl.zeros_like(acc), TF32)
        else:
            acc = dot(w, columns, acc, TF32)
    return acc


@triton.jit
def total(acc, ROWS: tl.constexpr, SPLITS: tl.constexpr):
    if SPLITS > 1:
        acc = tl.sum(acc, 0)
    return tl.sum(acc, 1)[None, :] if ROWS == 1 else tl.trans(acc)


@triton.jit
def product_scale(SCALE, col, N, BLOCK_ROWS: tl.constexpr, FORMAT: tl.constexpr):
    scale = 1.0
    if SCALE is not None and SCALES_PRODUCT & FORMAT:
        scale = load_blocks(SCALE, col, 0, N, 1, BLOCK_ROWS, 1, FORMAT)
    return scale


@triton.jit
def rounded_product(acc, scale, BIAS, bias, FORMAT: tl.constexpr, dtype: tl.constexpr):
    if SCALES_PRODUCT & FORMAT:
        acc = as_stored(acc, dtype) * scale
    if BIAS is not None:
        acc += as_stored(widen(bias), dtype)
    return as_stored(acc, dtype)


@triton.jit
def adapter_term(
    H, B, rows, cols, N, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    """SCALE * H @ B.T in these columns, for the two factors of a low-rank adapter. 0 if there is none."""
    term = 0.0
    if B is not None:
        row, col, k = tl.arange(0, ROWS)[:, None], cols.to(tl.int64)[:, None], tile_columns(0, RANK_BLOCK)
        h = load_operand(H + row * RANK + k, (row < rows) & (k < RANK), True)
        b = narrow(widen(load_operand(B + col * RANK + k, (col < N) & (k < RANK), True)), h.dtype)
        term = (
            total(accumulate(zeros(ROWS, cols.shape[0], RANK_BLOCK, 1, None, False), h, b, 1, False), ROWS, 1) * SCALE
        )
    return term
