"""Quantizing a tile to int8 or fp8.

Graphs derive their scales in too many ways to list, so a recipe arrives as a short program of
elementwise steps, packed into one constant. It is unrolled when the kernel is compiled.
"""

import struct
from collections.abc import Iterable

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import narrow, widen
from vendorfuse.kernels.common.rows import masked
from vendorfuse.kernels.compat import INTERPRETED

_STEPS = (
    "mul", "div", "add", "clamp_min", "clamp_max", "nan_above", "reciprocal", "round", "floor", "trunc",
    "float16", "bfloat16",
)  # fmt: skip
MUL, DIV, ADD, CLAMP_MIN, CLAMP_MAX, NAN_ABOVE, RECIPROCAL, ROUND, FLOOR, TRUNC, FLOAT16, BFLOAT16 = map(
    tl.constexpr, range(1, len(_STEPS) + 1)
)


def pack_steps(steps: Iterable[tuple[str, float]]) -> int:
    """STEPS for these (name, constant) pairs. Each takes 36 bits: the constant in fp32, then its number."""
    fields = (struct.unpack("I", struct.pack("f", value))[0] << 4 | _STEPS.index(name) + 1 for name, value in steps)
    return sum(field << 36 * i for i, field in enumerate(fields))


@triton.jit
def _from_bits(like, BITS: tl.constexpr):
    return tl.full(like.shape, BITS, tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def divide(a, b):
    """Correctly rounded, unlike Triton's own: one ulp decides whether a row's largest value truncates to 126 or 127."""
    if INTERPRETED:
        quotient = a / b
    else:
        boost = tl.where(tl.abs(b) < 1e-30, 4294967296.0, 1.0)  # a subnormal has no reciprocal
        a, b = a * boost, b * boost
        inverse = 1 / b
        quotient = a * inverse
        refined = tl.fma(tl.fma(-quotient, b, a), inverse, quotient)
        quotient = tl.where(tl.abs(refined) > 0, refined, quotient)  # it loses infinities and the sign of zero
    return quotient


@triton.jit
def _step(x, STEP: tl.constexpr, BITS: tl.constexpr):
    constant = _from_bits(x, BITS)
    if STEP == MUL:
        x *= constant
    elif STEP == DIV:
        x = divide(x, constant)
    elif STEP == ADD:
        x = x + 0.0 + constant  # as in `rounded_term`
    elif STEP == CLAMP_MIN:
        x = tl.where(x < constant, constant, x)  # keeps a NaN, which `tl.maximum` may not
    elif STEP == CLAMP_MAX:
        x = tl.where(x > constant, constant, x)
    elif STEP == NAN_ABOVE:
        x = tl.where(tl.abs(x) > constant, _from_bits(x, 0x7FC00000), x)
    elif STEP == RECIPROCAL:
        x = divide(tl.full(x.shape, 1.0, tl.float32), x)
    elif STEP == ROUND:  # to even: a sum of this size has no fraction bits
        x = tl.where(tl.abs(x) < 4194304.0, x + 12582912.0 - 12582912.0, x)
    elif STEP == FLOOR:
        x = tl.floor(x)
    elif STEP == TRUNC:
        x = tl.where(x < 0, -tl.floor(-x), tl.floor(x))
    elif STEP == FLOAT16:
        x = widen(narrow(x, tl.float16))
    else:
        x = widen(narrow(x, tl.bfloat16))
    return x


@triton.jit
def run_steps(x, STEPS: tl.constexpr):
    for i in tl.static_range(16):
        if STEPS >> 36 * i:
            x = _step(x, STEPS >> 36 * i & 15, STEPS >> 36 * i + 4 & 0xFFFFFFFF)
    return x


@triton.jit
def magnitude_bits(y, mask):
    """As integers, magnitudes keep their order and a NaN is the largest: a float maximum would drop it."""
    return masked(y, mask).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def amax_of(bits, AXIS: tl.constexpr):
    return tl.expand_dims(tl.max(bits, AXIS), AXIS).to(tl.float32, bitcast=True)


@triton.jit
def _fp8_by_hand(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, UNSIGNED_ZERO: tl.constexpr):
    """Round to nearest even. x is a NaN, or rounds to a finite value."""
    size = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    rounding = (1 << 22 - MANTISSA) - 1 + (size >> 23 - MANTISSA & 1)
    normal = (size + rounding >> 23 - MANTISSA) - (127 - BIAS << MANTISSA)
    # Added to a number whose ulp is the smallest code, a subnormal leaves its code in the low bits.
    subnormal = (tl.abs(x) + _from_bits(x, 151 - BIAS - MANTISSA << 23)).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(size < 128 - BIAS << 23, subnormal, normal)
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    if UNSIGNED_ZERO:
        code = tl.where(size > 0x7F800000, 0x80, tl.where(code == 0, 0, code | sign))
    else:
        code = tl.where(size > 0x7F800000, 0x7F, code | sign)
    return code


@triton.jit
def _encode(x, FORMAT: tl.constexpr, NATIVE: tl.constexpr):
    """The values' bits, as integers: not every target has fp8 types, and the interpreter rounds them wrongly."""
    if FORMAT == "int8":
        quantized = x.to(tl.int32)
    elif NATIVE and not INTERPRETED:
        if FORMAT == "float8_e4m3fnuz":
            quantized = x.to(tl.float8e4b8).to(tl.int8, bitcast=True)
        else:
            quantized = x.to(tl.float8e5 if FORMAT == "float8_e5m2" else tl.float8e4nv).to(tl.int8, bitcast=True)
    elif FORMAT == "float8_e4m3fn":
        quantized = _fp8_by_hand(x, 3, 7, False)
    elif FORMAT == "float8_e4m3fnuz":
        quantized = _fp8_by_hand(x, 3, 8, True)
    else:
        quantized = _fp8_by_hand(x, 2, 15, False)
    return quantized


@triton.jit
def as_bytes(quantized, RUN: tl.constexpr):
    """RUN columns at a time, if it is set: Ascend's cast takes some 400 bytes of buffer for each column."""
    if RUN and quantized.shape[1] > RUN:
        quantized = tl.reshape(tl.reshape(quantized, [quantized.numel // RUN, RUN]).to(tl.int8), quantized.shape)
    return quantized.to(tl.int8)


@triton.jit
def quantize(
    y, amax,
    FACTOR_STEPS: tl.constexpr, DIVIDES: tl.constexpr, VALUE_STEPS: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    factor = run_steps(amax, FACTOR_STEPS)
    if DIVIDES:
        y = divide(y, factor)
    else:
        y *= factor
    return _encode(run_steps(y, VALUE_STEPS), FORMAT, NATIVE)
