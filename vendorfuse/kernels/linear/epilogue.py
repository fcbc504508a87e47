"""What follows a matrix product while it is still in registers. Every GEMM, in Triton or Gluon, shares it."""

import triton
import triton.language as tl

from vendorfuse.kernels.common.activations import activate
from vendorfuse.kernels.common.rounding import narrow, widen

GROUP = tl.constexpr(8)  # rows of tiles. With large weights, 16 gain 1% on an H200 and lose 5% to 20% on an H100


@triton.jit
def as_stored(product, dtype: tl.constexpr):
    """As a GEMM would have left it: fp16 overflows where eager does, and the backward sees what the forward saw."""
    return widen(narrow(product, dtype))


@triton.jit
def finish(
    product, up, aux, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BACKWARD: tl.constexpr, dtype: tl.constexpr
):
    """The result, and the gradient of `up` in a gated backward. An operand that has no use may be anything.

    Without an activation, `aux` is the residual. In the backward, it is the activation's input, and
    `product` is the gradient of the forward's result.
    """
    second = product
    if ACTIVATION is None:
        first = product + aux
    elif BACKWARD:
        value, slope = activate(aux, ACTIVATION, dtype)
        first = product * up * slope if GATED else product * slope
        if ACTIVATION == "relu":
            first = tl.where(aux <= 0, 0.0, first)
        second = product * value
    else:
        value, _ = activate(product, ACTIVATION, dtype)
        first = value * up if GATED else value
    return first, second


@triton.jit
def tile_origin(tile, M, N, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Tiles go down a group of their rows at a time, so that those running together share operands in the cache."""
    per_group = GROUP * ((N + COLUMNS - 1) // COLUMNS)
    first = tile // per_group * GROUP
    height = tl.minimum((M + ROWS - 1) // ROWS - first, GROUP)
    return (first + tile % per_group % height) * ROWS, tile % per_group // height * COLUMNS
