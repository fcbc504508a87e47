"""Conversions between storage types and fp32, in which all arithmetic is done.

Triton's interpreter truncates to bf16 instead of rounding, so there the bits are moved by hand.
"""

from collections.abc import Iterable, Sequence

import triton
import triton.language as tl

from vendorfuse.kernels.compat import INTERPRETED


@triton.jit
def widen(x):
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Round fp32 to `dtype`, to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


def point(index: int) -> tl.constexpr:
    """A place where a graph may round. It owns two bits of the constant ROUNDS: fp16 and bf16."""
    return tl.constexpr(4**index)


def pack_roundings(points: Sequence[str], roundings: Iterable[tuple[str, str]]) -> int:
    """ROUNDS for these (point, dtype) pairs, in a kernel that has these points."""
    return sum({4 ** points.index(name) * {"float16": 1, "bfloat16": 2}[dtype] for name, dtype in roundings})


@triton.jit
def rounded(x, ROUNDS: tl.constexpr, POINT: tl.constexpr):
    """x, still in fp32, after the rounding that the user's graph applies at this point."""
    if POINT & ROUNDS:
        x = widen(narrow(x, tl.float16))
    if POINT * 2 & ROUNDS:
        x = widen(narrow(x, tl.bfloat16))
    return x


@triton.jit
def rounded_term(x, ROUNDS: tl.constexpr, POINT: tl.constexpr):
    """`rounded`, for a product that is added to next: the compiler would fuse the two, and drop the rounding."""
    if POINT * 3 & ROUNDS:
        x = rounded(x, ROUNDS, POINT) + 0.0
    return x
