"""What may stand before attention: an RMSNorm of each head, and then the rotary embedding.

Each column is loaded with its partner, the column that it turns with. So nothing moves between threads.
"""

import triton
import triton.language as tl

from vendorfuse.kernels.common.rounding import rounded, rounded_term, widen
from vendorfuse.kernels.norm.steps import AT_RESULT, AT_ROTATED, AT_SQUARE, AT_SUM, inverse_rms, normalise


@triton.jit
def _partners(cols, HALF: tl.constexpr, INTERLEAVED: tl.constexpr):
    """With a remainder, the compiler sees that they are contiguous."""
    return cols ^ 1 if INTERLEAVED else (cols + HALF) % (2 * HALF)


@triton.jit
def load_heads(X, live, cols, WIDTH: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr):
    """The first 2 * HALF columns have partners."""
    x = tl.load(X + cols, live & (cols < WIDTH), 0.0)
    partner = x
    if HALF:
        partner = tl.load(X + _partners(cols, HALF, INTERLEAVED), live & (cols < 2 * HALF), 0.0)
    return x, partner


@triton.jit
def load_gains(W, cols, WIDTH: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr):
    gain, partner = 1.0, 1.0
    if W is not None:
        gain, partner = load_heads(W, cols >= 0, cols, WIDTH, HALF, INTERLEAVED)
    return gain, partner


@triton.jit
def load_tables(COS, SIN, at, step, cols, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, PAIRED: tl.constexpr):
    """PAIRED tables have one column for each pair."""
    cos, sin = 1.0, 0.0
    if HALF:
        column = cols
        if PAIRED:
            column = cols // 2 if INTERLEAVED else cols % HALF
        cos = tl.load(COS + at + column * step, cols < 2 * HALF, 0.0)
        sin = tl.load(SIN + at + column * step, cols < 2 * HALF, 0.0)
    return cos, sin


@triton.jit
def prepare(
    x, partner, W, gain, partner_gain, cos, sin, cols,
    WIDTH: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    HALF: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """In fp32, rounded where the graph rounds. Without EPS there is no norm, and without HALF no rotation."""
    x, partner = widen(x), widen(partner)
    if EPS is not None:
        scale = inverse_rms(tl.sum(rounded(x * x, ROUNDS, AT_SQUARE), 1)[:, None] / WIDTH, EPS, ROUNDS)
        x = rounded(normalise(x, scale, W, gain, OFFSET, ROUNDS), ROUNDS, AT_RESULT)
        partner = rounded(normalise(partner, scale, W, partner_gain, OFFSET, ROUNDS), ROUNDS, AT_RESULT)
    if HALF:
        is_first = cols % 2 == 0 if INTERLEAVED else cols < HALF
        cross = rounded_term(partner * widen(sin), ROUNDS, AT_ROTATED)
        turned = rounded_term(x * widen(cos), ROUNDS, AT_ROTATED) + tl.where(is_first, -cross, cross)
        x = tl.where(cols < 2 * HALF, rounded(turned, ROUNDS, AT_SUM), x)
    return tl.where(cols < WIDTH, x, 0.0)
