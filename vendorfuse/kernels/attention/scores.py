"""The steps between attention's two products."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import widen

NEGATIVE_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def tanh(x):
    """Not every vendor's library has one. Near zero the exponential would cancel."""
    square, decay = x * x, tl.exp(-2 * tl.abs(x))
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def masked(scores, MASK, mask, BIAS, bias, FILL: tl.constexpr, INVERTED: tl.constexpr, BIAS_LAST: tl.constexpr):
    if BIAS is not None:
        if not BIAS_LAST:
            scores += widen(bias)
    if MASK is not None:
        if FILL is None:
            scores += widen(mask)
        else:
            scores = tl.where(mask, FILL, scores) if INVERTED else tl.where(mask, scores, FILL)
    if BIAS is not None:
        if BIAS_LAST:
            scores += widen(bias)
    return scores


@triton.jit
def finite(top):
    """What to subtract from scores whose largest is `top`."""
    return tl.where(top == NEGATIVE_INFINITY, 0.0, top)


@triton.jit
def averaged(acc, total, EMPTY_IS_ZERO: tl.constexpr):
    return tl.where(total == 0, 0.0, acc / total) if EMPTY_IS_ZERO else acc / total
