"""A tile of a decode linear's weight: loading it and, if it is quantized, turning its codes into numbers.

A quantized weight arrives as bytes. CODES names their type, and is None for any other weight.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.common.rows import tile_columns
from vendorfuse.kernels.compat import INTERPRETED, bytes_into, prefetch_to_l2

# The bits of the constant FORMAT.
HIGH_FIRST = tl.constexpr(1)  # of a byte's two codes
SCALES_PRODUCT = tl.constexpr(2)  # else the scale multiplies the weight
ADDS_ZERO = tl.constexpr(4)  # after the scale. Else it is subtracted before
BLOCKS_BY_COLUMN = tl.constexpr(8)  # the scales and zero points lie as [in, out]
CONVERTS = tl.constexpr(16)  # the card has an instruction for this fp8 type
PERMUTES = tl.constexpr(32)  # the card is NVIDIA's, and has an instruction that moves bytes

VECTOR = tl.constexpr(8)  # neighbours in a row of the input that a thread loads together


@triton.jit
def load_weights(
    W, w_row, cols, start, N, K: tl.constexpr, DEPTH_BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    BY_COLUMN: tl.constexpr, ZERO_MASKED: tl.constexpr, PACKED: tl.constexpr, ROWS: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """Floats are rounded here if autocast would have, so that no copy is made. An element holds PACKED weights."""
    span = tl.arange(0, DEPTH_BLOCK // PACKED // SPLITS)
    IS_BYTES: tl.constexpr = W.dtype.element_ty.is_int()
    if IS_BYTES and ROWS == 1:
        if VECTOR < DEPTH_BLOCK and not BY_COLUMN:
            # With wider loads, threads would trade the codes through shared memory to meet their columns of the input.
            span = tl.multiple_of(tl.max_contiguous(span, VECTOR // PACKED), VECTOR // PACKED)
    k, col = (start // PACKED + span)[None, :], cols.to(tl.int64)[:, None]
    if SPLITS > 1:
        k, col = k[None, :, :] + DEPTH_BLOCK // SPLITS * tl.arange(0, SPLITS)[:, None, None], col[None, :, :]
    pointers = W + k.to(tl.int64) * w_row + col if BY_COLUMN else W + col * w_row + k
    w = tl.load(pointers, (col < N) & (k < K // PACKED), 0.0, eviction_policy="evict_first")
    if w.dtype.is_floating():
        if w.dtype != dtype:
            w = narrow(widen(w), dtype)
        if ZERO_MASKED:  # for a compiler that ignores `other`. It costs a second trip through shared memory
            w = tl.where(k < K, w, tl.zeros_like(w))
    return w


@triton.jit
def prefetch_weights(W, w_row, cols, N, K: tl.constexpr, START: tl.constexpr, AHEAD: tl.constexpr):
    """One address for each 32 elements. Those past the end repeat an earlier one."""
    k = tl.minimum(START + tl.arange(0, AHEAD // 32) * 32, K - 1)
    prefetch_to_l2(W + tl.minimum(cols, N - 1).to(tl.int64)[:, None] * w_row + k[None, :])


@triton.jit
def _field(stored, FLIP: tl.constexpr, SHIFT: tl.constexpr, MASK: tl.constexpr, FORMAT: tl.constexpr):
    """A small integer in the low bits of 2^23 is that much more than it. A conversion would be the slowest step."""
    if False if INTERPRETED else PERMUTES & FORMAT:
        values = bytes_into(stored, FLIP, SHIFT, MASK, 0x4B000000)
    else:
        bits = stored.to(tl.uint8, bitcast=True).to(tl.uint32)
        values = ((bits ^ FLIP) >> SHIFT & MASK | 0x4B000000).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _integers(stored, CODES: tl.constexpr, FORMAT: tl.constexpr):
    """As floats that are all too large by the second result."""
    SIGN: tl.constexpr = 128 if CODES == "int8" else 8 if CODES == "int4" else 0
    if CODES == "int4" or CODES == "uint4":
        low, high = _field(stored, SIGN * 17, 0, 15, FORMAT), _field(stored, SIGN * 17, 4, 15, FORMAT)
        values = tl.interleave(high, low) if HIGH_FIRST & FORMAT else tl.interleave(low, high)
    else:
        values = _field(stored, SIGN, 0, 255, FORMAT)
    return values, 8388608.0 + SIGN


@triton.jit
def _floats(stored, CODES: tl.constexpr, FORMAT: tl.constexpr):
    """Without an instruction, the bits are moved into a float16, whose exponent has another bias."""
    bits = stored.to(tl.uint16)
    if CODES == "float8_e5m2":
        values = (bits << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif False if INTERPRETED else CONVERTS & FORMAT:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        half = (bits & 128) << 8 | (bits & 127) << 7
        is_nan = (bits & 127) == 127 if CODES == "float8_e4m3fn" else bits == 128
        half = tl.where(is_nan, 0x7E00, half).to(tl.uint16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * (256.0 if CODES == "float8_e4m3fn" else 128.0)
    return values


@triton.jit
def load_blocks(
    P, col, k, N, DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr
):  # fmt: skip
    """The scale or zero point at (col, k). BLOCK_ROWS x GROUP weights share one, and BLOCK_ROWS of 0 means all."""
    if BLOCK_ROWS:
        row, rows = tl.minimum(col, N - 1) // BLOCK_ROWS, (N + BLOCK_ROWS - 1) // BLOCK_ROWS
    else:
        row, rows = col * 0, 1
    if GROUP == DEPTH:
        at = row
    else:
        group = tl.minimum(k, DEPTH - 1) // GROUP
        at = group * rows + row if BLOCKS_BY_COLUMN & FORMAT else row * (DEPTH // GROUP) + group
    return widen(tl.load(P + at))


@triton.jit
def _over_tile(
    P, cols, first, N, DEPTH: tl.constexpr, DEPTH_BLOCK: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """One load serves RUN columns of the step."""
    k = first + RUN * tl.arange(0, DEPTH_BLOCK // RUN)[None, :]
    values = load_blocks(P, cols[:, None], k, N, DEPTH, BLOCK_ROWS, GROUP, FORMAT)
    if values.shape[1] > 1:
        runs = tl.broadcast_to(values[:, :, None], [cols.shape[0], DEPTH_BLOCK // RUN, RUN])
        values = tl.reshape(runs, [cols.shape[0], DEPTH_BLOCK])
    return values


@triton.jit
def dequantized(
    w, SCALE, ZERO, cols, origin, start, N, K: tl.constexpr, DEPTH: tl.constexpr, DEPTH_BLOCK: tl.constexpr,
    CODES: tl.constexpr, CODE_OFFSET: tl.constexpr, CODE_FACTOR: tl.constexpr, FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """The tile at `start` of the K columns that begin at `origin`, in a weight of DEPTH."""
    if CODES is not None:
        if CODES == "float8_e4m3fn" or (CODES == "float8_e4m3fnuz" or CODES == "float8_e5m2"):
            w = _floats(w, CODES, FORMAT)
        else:
            w, excess = _integers(w, CODES, FORMAT)
            w -= excess - CODE_OFFSET
        if ZERO is not None:
            zero = _over_tile(ZERO, cols, origin + start, N, DEPTH, DEPTH_BLOCK, BLOCK_ROWS, GROUP, RUN, FORMAT)
            if not ADDS_ZERO & FORMAT:
                w -= zero
        if CODE_FACTOR != 1:
            w *= CODE_FACTOR
        if SCALE is not None and not SCALES_PRODUCT & FORMAT:
            w *= _over_tile(SCALE, cols, origin + start, N, DEPTH, DEPTH_BLOCK, BLOCK_ROWS, GROUP, RUN, FORMAT)
        if ADDS_ZERO & FORMAT:
            w += zero
        if K % DEPTH_BLOCK:
            w = tl.where(tile_columns(start, DEPTH_BLOCK) < K, w, 0.0)
        w = narrow(w, dtype)
    return w
