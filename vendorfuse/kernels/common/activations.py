"""The activations, each with its derivative. `lowering/ops/activations.py` has them in plain PyTorch."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def reciprocal(positive, dtype: tl.constexpr):
    if dtype == tl.float32:
        result = 1 / positive
    else:
        root = tl.rsqrt(positive)
        result = root * root  # fewer instructions than a division
    return result


@triton.jit
def _logistic(x, z, dz, dtype: tl.constexpr):
    """x * sigmoid(z), and its derivative if dz is z's.

    Unlike 0.5 + 0.5 tanh, this keeps its relative accuracy in the negative tail.
    """
    gate = reciprocal(1 + tl.exp2(z * -LOG2_E), dtype)
    return x * gate, gate + gate * (1 - gate) * x * dz


@triton.jit
def _gelu(x, dtype: tl.constexpr):
    bell = tl.exp2(x * x * (-0.5 * LOG2_E))
    if dtype == tl.float32:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:  # Abramowitz and Stegun's 7.1.26, to 1e-7. With `tl.erf`, a 128 x 128 tile spills on sm90
        t = reciprocal(1 + 0.2316418883 * tl.abs(x), dtype)
        series = 0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145)))
        tail = bell * t * series
        gate = tl.where(x < 0, tail, 1 - tail)
    return x * gate, gate + x * 0.3989422804014327 * bell


@triton.jit
def activate(x, ACTIVATION: tl.constexpr, dtype: tl.constexpr):
    """The activation and its derivative. A 16-bit `dtype` hides the error of cheaper forms."""
    if ACTIVATION == "quick_gelu":
        value, slope = _logistic(x, 1.702 * x, 1.702, dtype)
    elif ACTIVATION == "silu":
        value, slope = _logistic(x, x, 1.0, dtype)
    elif ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), 1.0  # `finish` zeroes the gradient, which may be infinite
    elif ACTIVATION == "gelu_tanh":
        cubic = 0.07135481627260025 * x * x  # 0.044715 * sqrt(8 / pi)
        value, slope = _logistic(x, x * (1.5957691216057308 + cubic), 1.5957691216057308 + 3 * cubic, dtype)
    else:
        tl.static_assert(ACTIVATION == "gelu")
        value, slope = _gelu(x, dtype)
    return value, slope


@triton.jit
def activate_gate(gate, GATE: tl.constexpr):
    """For a norm: the gate's activation, "silu" or "sigmoid", and its derivative."""
    value = 1 / (1 + tl.exp2(gate * -LOG2_E))
    slope = value * (1 - value)
    if GATE == "silu":
        slope = value + gate * slope
        value *= gate
    return value, slope
