"""What follows a matrix product while it is still in registers. Every GEMM, in Triton or Gluon, shares it."""

import triton
import triton.language as tl

from vendorfuse.kernels.rounding import narrow, widen

LOG2_E = tl.constexpr(1.4426950408889634)
GROUP = tl.constexpr(8)  # rows of tiles. With large weights, 16 gain 1% on an H200 and lose 5% to 20% on an H100


@triton.jit
def _reciprocal(positive):
    root = tl.rsqrt(positive)
    return root * root  # fewer instructions than a division


@triton.jit
def _logistic(x, z, dz):
    """x * sigmoid(z), and its derivative if dz is z's.

    Unlike 0.5 + 0.5 tanh, this keeps its relative accuracy in the negative tail.
    """
    gate = _reciprocal(1 + tl.exp2(z * -LOG2_E))
    return x * gate, gate + gate * (1 - gate) * x * dz


@triton.jit
def _gelu(x):
    """By Abramowitz and Stegun's 7.1.26, to 1e-7. With `tl.erf`, a 128 x 128 tile spills on sm90."""
    bell = tl.exp2(x * x * (-0.5 * LOG2_E))
    t = _reciprocal(1 + 0.2316418883 * tl.abs(x))
    tail = bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    gate = tl.where(x < 0, tail, 1 - tail)
    return x * gate, gate + x * 0.3989422804014327 * bell


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """The activation and its derivative."""
    if ACTIVATION == "quick_gelu":
        value, slope = _logistic(x, 1.702 * x, 1.702)
    elif ACTIVATION == "silu":
        value, slope = _logistic(x, x, 1.0)
    elif ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), 1.0  # `finish` zeroes the gradient, which may be infinite
    elif ACTIVATION == "gelu_tanh":
        cubic = 0.07135481627260025 * x * x  # 0.044715 * sqrt(8 / pi)
        value, slope = _logistic(x, x * (1.5957691216057308 + cubic), 1.5957691216057308 + 3 * cubic)
    else:
        tl.static_assert(ACTIVATION == "gelu")
        value, slope = _gelu(x)
    return value, slope


@triton.jit
def as_stored(product, dtype: tl.constexpr):
    """As a GEMM would have left it: fp16 overflows where eager does, and the backward sees what the forward saw."""
    return widen(narrow(product, dtype))


@triton.jit
def finish(product, up, given, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BACKWARD: tl.constexpr):
    """The result, and the gradient of `up` in a gated backward. An operand that has no use may be anything.

    Without an activation, `given` is the residual. In the backward, it is the activation's input, and
    `product` is the gradient of the forward's result.
    """
    second = product
    if ACTIVATION is None:
        first = product + given
    elif BACKWARD:
        value, slope = activate(given, ACTIVATION)
        first = product * up * slope if GATED else product * slope
        if ACTIVATION == "relu":
            first = tl.where(given <= 0, 0.0, first)
        second = product * value
    else:
        value, _ = activate(product, ACTIVATION)
        first = value * up if GATED else value
    return first, second


@triton.jit
def tile_origin(tile, M, N, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles go down a group of their rows at a time, so that those running together share operands in the cache."""
    per_group = GROUP * ((N + COLUMNS - 1) // COLUMNS)
    first = tile // per_group * GROUP
    height = tl.minimum((M + ROWS - 1) // ROWS - first, GROUP)
    return (first + tile % per_group % height) * ROWS, tile % per_group // height * COLUMNS
