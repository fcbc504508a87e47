"""A GEMM with an epilogue, in plain Triton. The Gluon ones in `gluon/` take the same operands."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import widen
from vendorfuse.kernels.common.rows import load, store, tile_columns, tile_of, tile_rows, tiles_per_program
from vendorfuse.kernels.compat import INTERPRETED
from vendorfuse.kernels.linear.epilogue import as_stored, finish, tile_origin


@triton.jit
def load_operand(pointers, mask, RAGGED: tl.constexpr):
    """Past the end of a RAGGED depth it is zero, even where a masked load ignores `other`."""
    values = tl.load(pointers, mask, other=0.0)
    if RAGGED:
        values = tl.where(mask, values, tl.zeros_like(values))
    return values


@triton.jit
def dot(a, b, acc, TF32: tl.constexpr):
    if INTERPRETED:  # its bf16 products are garbage
        a, b = widen(a), widen(b)
    return tl.dot(a, b, acc, input_precision="tf32" if TF32 else "ieee")


@triton.jit
def with_bias(acc, BIAS, cols, mask, dtype: tl.constexpr):
    if BIAS is not None:
        acc += load(BIAS + cols, mask)
    return as_stored(acc, dtype)


@triton.jit
def _multiply(
    A, B, B_UP, acc, up, row, cols, M, N, K, a_row, b_row, b_step, TF32: tl.constexpr, RAGGED: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
):  # fmt: skip
    for start in range(0, K, DEPTH_BLOCK):
        k = start + tl.arange(0, DEPTH_BLOCK)
        a_mask, b_mask = row < M, cols < N
        if RAGGED:
            a_mask, b_mask = a_mask & (k < K)[None, :], b_mask & (k < K)[:, None]
        a = load_operand(A + row * a_row + k[None, :], a_mask, RAGGED)
        b_at = cols * b_row + k.to(tl.int64)[:, None] * b_step
        acc = dot(a, load_operand(B + b_at, b_mask, RAGGED), acc, TF32)
        if B_UP is not None:
            up = dot(a, load_operand(B_UP + b_at, b_mask, RAGGED), up, TF32)
    return acc, up


@triton.jit(do_not_specialize=["M"])
def linear_plain(
    A, B, B_UP, BIAS, BIAS_UP, AUX, AUX_UP, A2, B2, B2_UP, OUT, OUT2, OUT3,
    M, N, K, a_row, b_row, b_step, b2_row, b2_step, K2: tl.constexpr, SCALE2: tl.constexpr,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr, TF32: tl.constexpr, RAGGED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, DEPTH_BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """The epilogue of A @ B.T + BIAS, for A of M x K and B of N x K. Each AUX and OUT is M x N and contiguous.

    With an A2, of M x K2 and contiguous, SCALE2 * A2 @ B2.T is part of the product.
    Forward, B_UP makes it gated, and OUT2 and OUT3 may keep the two products.
    Backward, AUX and AUX_UP are those, and OUT and OUT2 their gradients.
    """
    dtype: tl.constexpr = A.dtype.element_ty
    for turn in range(tiles_per_program(tl.cdiv(M, ROWS) * tl.cdiv(N, BLOCK), PERSISTENT)):
        m, n = tile_origin(tile_of(turn), M, N, ROWS, BLOCK)
        row = (m + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cols = (n + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
        acc = tl.zeros([ROWS, BLOCK], tl.float32)
        up = acc
        if A2 is not None:
            acc, up = _multiply(
                A2, B2, B2_UP, acc, up, row, cols, M, N, K2, K2, b2_row, b2_step, TF32, True, DEPTH_BLOCK
            )
            acc, up = acc * SCALE2, up * SCALE2
        acc, up = _multiply(A, B, B_UP, acc, up, row, cols, M, N, K, a_row, b_row, b_step, TF32, RAGGED, DEPTH_BLOCK)

        at, mask = row * N + cols, (row < M) & (cols < N)
        acc = with_bias(acc, BIAS, cols, cols < N, dtype)
        if AUX_UP is None:
            up = with_bias(up, BIAS_UP, cols, cols < N, dtype)
        else:
            up = load(AUX_UP + at, mask)
        aux = tl.zeros_like(acc)
        if AUX is not None:
            aux = load(AUX + at, mask)
        first, second = finish(acc, up, aux, ACTIVATION, B_UP is not None or AUX_UP is not None, BACKWARD, dtype)
        store(OUT + at, first, mask)
        if OUT2 is not None:
            store(OUT2 + at, second, mask)
        if OUT3 is not None:
            store(OUT3 + at, up, mask)


@triton.jit
def linear_epilogue(
    PRODUCT, UP, AUX, OUT, OUT2, count,
    ACTIVATION: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """The same epilogue as a pass of its own, over products that the vendor's BLAS has stored. OUT may be PRODUCT."""
    for turn in range(tiles_per_program(tl.cdiv(count, ROWS * BLOCK), PERSISTENT)):
        at = tile_of(turn).to(tl.int64) * (ROWS * BLOCK) + tl.arange(0, ROWS * BLOCK)
        product = load(PRODUCT + at, at < count)
        up, aux = product, product
        if UP is not None:
            up = load(UP + at, at < count)
        if AUX is not None:
            aux = load(AUX + at, at < count)
        first, second = finish(product, up, aux, ACTIVATION, UP is not None, BACKWARD, OUT.dtype.element_ty)
        store(OUT + at, first, at < count)
        if OUT2 is not None:
            store(OUT2 + at, second, at < count)


@triton.jit(do_not_specialize=["M"])
def copy_columns(
    X, OUT, M, N, out_row, START: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PERSISTENT: tl.constexpr
):  # fmt: skip
    """X, of M x N and contiguous, to the columns of OUT from START on."""
    for turn in range(tiles_per_program(tl.cdiv(M, ROWS) * tl.cdiv(N, BLOCK), PERSISTENT)):
        row = tile_rows(tile_of(turn) // tl.cdiv(N, BLOCK), ROWS)
        col = tile_columns(tile_of(turn) % tl.cdiv(N, BLOCK) * BLOCK, BLOCK)
        mask = (row < M) & (col < N)
        tl.store(OUT + row * out_row + START + col, tl.load(X + row * N + col, mask), mask)
