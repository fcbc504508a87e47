"""The arithmetic that the norm kernels share, with the points at which a graph may round it."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import point, rounded, widen

POINTS = (
    "branch", "sum", "activation", "input", "centre", "centred", "square", "mean", "variance", "root", "divisor",
    "scale", "weight", "gain", "weighted", "partial", "product", "normed", "result", "smoothed", "rotated",
    "mod_gain", "mod_product",
)  # fmt: skip
(
    AT_BRANCH, AT_SUM, AT_ACTIVATION, AT_INPUT, AT_CENTRE, AT_CENTRED, AT_SQUARE, AT_MEAN, AT_VARIANCE, AT_ROOT,
    AT_DIVISOR, AT_SCALE, AT_WEIGHT, AT_GAIN, AT_WEIGHTED, AT_PARTIAL, AT_PRODUCT, AT_NORMED, AT_RESULT, AT_SMOOTHED,
    AT_ROTATED, AT_MOD_GAIN, AT_MOD_PRODUCT,
) = map(point, range(len(POINTS)))  # fmt: skip


@triton.jit
def load_columns(W, cols, mask):
    """One value a column, not yet widened, in the mask's shape.

    Spread over the tile's rows, it needs no trip through shared memory. But Ascend has no stride of zero.
    """
    if W is None:
        w = 1.0
    else:
        w = tl.load(W + tl.broadcast_to(cols, mask.shape), mask, other=0.0)
    return w


@triton.jit
def inverse_rms(mean, eps, ROUNDS: tl.constexpr):
    variance = rounded(rounded(mean, ROUNDS, AT_MEAN) + tl.cast(eps, tl.float32), ROUNDS, AT_VARIANCE)
    if AT_ROOT * 3 & ROUNDS:
        scale = 1 / rounded(tl.sqrt(variance), ROUNDS, AT_ROOT)
    else:
        scale = tl.rsqrt(variance)
    return scale


@triton.jit
def normalise(h, scale, W, w, OFFSET: tl.constexpr, ROUNDS: tl.constexpr):
    """h * scale * (w + OFFSET), where w was loaded from W."""
    scale = rounded(scale, ROUNDS, AT_SCALE)
    if W is None:
        y = h * scale
    else:
        gain = rounded(widen(w), ROUNDS, AT_WEIGHT)
        if OFFSET != 0:
            gain = rounded(gain + OFFSET, ROUNDS, AT_GAIN)
        if AT_WEIGHTED * 3 & ROUNDS:
            y = rounded(h * gain, ROUNDS, AT_WEIGHTED) * scale
        else:
            y = rounded(h * scale, ROUNDS, AT_PARTIAL) * gain
    return rounded(y, ROUNDS, AT_PRODUCT)
