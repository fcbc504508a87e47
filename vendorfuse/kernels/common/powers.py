"""Constant powers of a magnitude, to a few fp32 ulps and without libdevice."""

import triton
import triton.language as tl

LARGEST = tl.constexpr(3.4028234663852886e38)
ROOT_HALF_BITS = tl.constexpr(0x3F3504F3)
TWO_OVER_LN2 = tl.constexpr(2.8853900817779268)


@triton.jit
def power(x, P: tl.constexpr):
    """x ** P, where x is not negative. It may be 0, inf or NaN."""
    if P % 0.5 != 0 or P * P > 64:
        result = _any_power(x, P)
    elif P < 0:
        result = 1 / _product(x, -P)
    else:
        result = _product(x, P)
    return result


@triton.jit
def _product(x, P: tl.constexpr):
    """For a small multiple of a half."""
    if P % 1 == 0:
        result = tl.full(x.shape, 1, tl.float32)
    else:
        result = tl.sqrt(x)
    for _ in tl.static_range(int(P // 1)):
        result *= x
    return result


@triton.jit
def _log2(x):
    """The logarithm of a positive, finite x as a whole number and a rest within ±1/2."""
    is_small = x < 1e-30  # subnormals among them
    bits = tl.where(is_small, x * 16777216.0, x).to(tl.int32, bitcast=True)
    exponent = (bits - ROOT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    s = (mantissa - 1) / (mantissa + 1)
    z = s * s
    atanh = s + s * z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9))))
    return exponent.to(tl.float32) - tl.where(is_small, 24.0, 0.0), atanh * TWO_OVER_LN2


@triton.jit
def _any_power(x, P: tl.constexpr):
    """exp2(P * log2(x)) would lose as many bits as that product has before the point, so those are kept apart."""
    SPLITTER: tl.constexpr = P * 2199023255553.0  # 2**41 + 1
    HEAD: tl.constexpr = SPLITTER - (SPLITTER - P)  # P's first 12 bits, whose product with `whole` is exact
    whole, rest = _log2(x)
    head, tail = whole * HEAD, whole * (P - HEAD) + rest * P
    half = tl.floor((head + tail) * 0.5 + 0.5)
    scale = tl.exp2(half)  # applied twice, since the whole power of two may be out of range
    result = tl.exp2((head - 2 * half) + tail) * scale * scale
    return tl.where((x > 0) & (x <= LARGEST), result, x if P > 0 else 1 / x)
