"""Faults that fused norm, activation and GEMM kernels, and the passes that find them, tend to have.

Each case compares torch.compile(backend=$CASES_BACKEND) with eager; compare.py has the rules.
`fusing` adds what must be lowered in it, and that the kernels ran.
"""

import torch
import torch.nn.functional as F
from torch.linalg import vector_norm

from tests.support.compare import (
    BF16,
    DEVICE,
    F16,
    INF,
    NAN,
    build,
    check,
    check_part,
    needs_gpu,
    rand,
    skip_unless_free_gib,
    without_recompiling,
)
from tests.support.observe import fusing


def inverse_rms(x, eps=1e-6):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rms_norm(x, w, eps=1e-6):
    wide = x.float()
    return w * (wide * inverse_rms(wide, eps)).to(x.dtype)


def add_rms_norm(x, residual, w):
    total = x + residual
    return rms_norm(total, w), total


def quick_gelu(x):
    return x * torch.sigmoid(1.702 * x)


# Layout and size


@fusing("rms_norm", backward=True)
def test_heads_sliced_from_a_packed_projection():
    """Rows of a sliced 3-D view are addressed as if one stride separated them all."""

    def fn(qkv, w):
        keys = qkv[:, 256:384].unflatten(-1, (2, 64))
        return rms_norm(keys, w)

    check(fn, rand(9, 512, dtype=BF16), rand(64, dtype=BF16), grad=True)


@fusing("rms_norm")
def test_transposed_input():
    """The normalised axis is assumed to have stride 1, or the output loses the input's layout."""
    check(rms_norm, rand(96, 40).t(), rand(96))


@fusing("rms_norm")
def test_odd_width_and_misaligned_second_call():
    """Vector loads run past an odd row, or rely on the alignment seen at compile time."""
    compiled = build(rms_norm)
    check(rms_norm, rand(5, 515, dtype=F16), rand(515, dtype=F16), compiled=compiled)
    x = rand(5 * 515 + 1, dtype=F16)[1:].view(5, 515)
    check(rms_norm, x, rand(518, dtype=F16)[3:], compiled=compiled)


@fusing()
def test_empty_batch():
    """Zero rows launch an empty grid or leave the weight gradient uninitialised."""
    check(add_rms_norm, rand(0, 128), rand(0, 128), rand(128), grad=True)


@fusing("add+rms_norm")
def test_row_count_changes_without_recompiling():
    """The fusion pins a dynamic row count, so each new length recompiles or reuses a stale grid."""
    compiled, w = build(add_rms_norm, dynamic=True), rand(128)
    check(add_rms_norm, rand(6, 128), rand(6, 128), w, compiled=compiled)
    for rows in (3, 17, 130):
        check(add_rms_norm, rand(rows, 128), rand(rows, 128), w, compiled=without_recompiling(compiled))


# Precision and dtypes


@fusing("rms_norm")
def test_float16_squares_overflow():
    """Squares are formed or summed in float16 and overflow for ordinary large activations."""
    check(rms_norm, rand(4, 1024, dtype=F16, scale=3000), rand(1024, dtype=F16))


@fusing("add+rms_norm", backward=True)
def test_float32_weight_with_bfloat16_input():
    """The weight is read in the input's dtype, or the promoted result is narrowed."""
    check(add_rms_norm, rand(8, 256, dtype=BF16), rand(8, 256, dtype=BF16), rand(256), grad=True)


@fusing("rms_norm")
def test_one_plus_weight_keeps_small_offsets():
    """The 1 + w of a zero-centred weight is rounded in the weight's own dtype."""

    def fn(x, w):
        return x * inverse_rms(x) * (1.0 + w.float())

    check(fn, rand(8, 192), rand(192, dtype=BF16, scale=1e-3))


@fusing("rms_norm")
def test_graphs_that_differ_only_in_eps():
    """A matcher or a cache ignores eps and serves the kernel built for another value."""
    x, w = rand(6, 128, scale=1e-3), rand(128)
    check(lambda x, w: rms_norm(x, w, 1e-6), x, w)
    torch.compiler.reset()
    check(lambda x, w: rms_norm(x, w, 1e-5), x, w)


@fusing("rms_norm+quant")
def test_int8_dynamic_quantisation_with_a_zero_row():
    """Codes are truncated instead of rounded, or a zero row divides by a zero scale."""

    def fn(x, w):
        y = rms_norm(x, w)
        scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
        return (y / scale).round().clamp(-128, 127).to(torch.int8), scale

    x = rand(12, 320)
    x[4] = 0
    check(fn, x, rand(320))


# Residuals and shared values


@fusing("add+rms_norm", backward=True)
def test_gradient_arrives_through_both_outputs():
    """The gradient of the returned sum is dropped, or is sent through the norm's backward."""
    check(add_rms_norm, rand(2, 7, 160), rand(2, 7, 160), rand(160), grad=True)


@fusing("add+rms_norm")
def test_residual_updated_in_place():
    """An in-place residual update is lost or applied twice, or the other input is overwritten."""

    def fn(x, residual, w):
        residual.add_(x)
        return rms_norm(residual, w)

    check(fn, rand(10, 128), rand(10, 128), rand(128))


@fusing("add+rms_norm", backward=True)
def test_broadcast_residual():
    """A residual shared by the batch is indexed as a full tensor, or its gradient is not summed."""
    check(add_rms_norm, rand(3, 5, 96), rand(5, 96), rand(96), grad=True)


@fusing("rms_norm", backward=True)
def test_intermediates_have_other_users():
    """Values inside the matched pattern are erased although something else reads them."""

    def fn(x, w):
        scale = inverse_rms(x)
        unit = x * scale
        return unit * w, unit.sum(0), scale

    check(fn, rand(40, 64), rand(64), grad=True)


# Vector norms


@fusing("vector_norm")
def test_max_norm_propagates_nan():
    """A hardware maximum skips NaN, so the max-norm of a bad row looks healthy."""
    x = rand(5, 300)
    x[0, 0], x[1, 299], x[2, 7] = NAN, NAN, -INF
    check(lambda x: vector_norm(x, INF, dim=-1), x)


@fusing("vector_norm")
def test_padding_lanes_stay_out_of_negative_orders():
    """Masked lanes load as zero and drag negative-order and min norms down to zero."""

    def fn(x):
        return vector_norm(x, -2, dim=-1), vector_norm(x, -INF, dim=-1)

    check(fn, rand(6, 75).abs() + 0.5)


@fusing("vector_norm", backward=True)
def test_norm_gradient_at_zero():
    """The backward divides by a zero norm where eager gives a zero gradient."""
    x = rand(5, 48)
    x[2] = 0
    check(lambda x: vector_norm(x, dim=-1), x, grad=True)


def test_norm_over_an_axis_of_length_one():
    """A shortcut for one-element reductions keeps the reduced axis or the sign."""
    check(lambda x: vector_norm(x, dim=-1), rand(4, 6, 1))


# QuickGELU and GEMM epilogues


@fusing("quick_gelu", backward=True)
def test_quick_gelu_far_from_zero():
    """The exponential overflows into NaN, or cancellation wipes out the negative tail."""
    centres = torch.tensor([-3e4, -200, -12, -6, 0, 6, 200, 3e4], device=DEVICE)
    x = (centres[:, None] + rand(8, 64, scale=0.25)).to(BF16)
    check(quick_gelu, x, grad=True)


@fusing("quick_gelu")
def test_addmm_coefficients_reach_the_epilogue():
    """Fusing an activation into addmm drops alpha and beta."""

    def fn(bias, a, b):
        return quick_gelu(torch.addmm(bias, a, b, beta=0.25, alpha=-1.5))

    check(fn, rand(72, dtype=BF16), rand(33, 48, dtype=BF16), rand(48, 72, dtype=BF16, scale=0.2))


# Look-alikes: close to a fusable pattern, but another function


@fusing()
def test_lookalike_other_axis():
    """A mean down the columns of a square tensor is taken for a row norm."""

    def fn(x, w):
        return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * w

    check(fn, rand(64, 64), rand(64))


@fusing()
def test_lookalike_eps_outside_the_root():
    """An eps added after the square root is moved inside it."""

    def fn(x, w):
        return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-5) * w

    check(fn, rand(8, 128, scale=1e-2), rand(128))


@fusing()
def test_lookalike_statistics_of_another_tensor():
    """The tensor that is scaled is assumed to be the tensor that was measured."""
    check(lambda x, y, w: x * inverse_rms(y) * w, rand(8, 128), rand(8, 128, scale=3), rand(128))


@fusing("rms_norm")
def test_lookalike_weight_on_another_axis():
    """A per-row gain on a square tensor is applied per column."""
    check(lambda x, w: x * inverse_rms(x) * w[:, None], rand(64, 64), rand(64))


@fusing("add+rms_norm")
def test_lookalike_add_with_alpha():
    """The alpha of the residual add is ignored."""

    def fn(x, residual, w):
        total = torch.add(x, residual, alpha=0.3)
        return rms_norm(total, w), total

    check(fn, rand(8, 128), rand(8, 128), rand(128))


@fusing()
def test_lookalike_other_sigmoid_slope():
    """A slope of 1.7 is matched loosely and computed as 1.702."""
    check(lambda x: x * torch.sigmoid(1.7 * x), rand(8, 256, scale=2))


@fusing()
def test_lookalike_sigmoid_of_another_tensor():
    """A gate computed from a second tensor is taken for QuickGELU."""
    check(lambda x, gate: x * torch.sigmoid(1.702 * gate), rand(8, 256), rand(8, 256))


# GPU only


@needs_gpu
@fusing("rms_norm")
def test_more_than_2_to_the_31_elements():
    """Row offsets are computed in 32 bits and wrap."""
    skip_unless_free_gib(20)
    rows = 2**31 // 4096 + 8
    x, w = torch.randn(rows, 4096, dtype=BF16, device=DEVICE), rand(4096, dtype=BF16)
    y = build(rms_norm)(x, w)
    for part in (slice(0, 16), slice(rows - 16, rows)):
        check_part(rms_norm, y[part], x[part].clone(), w)


@needs_gpu
@fusing("add+rms_norm", backward=True)
def test_cuda_graph_replay_forward_and_backward():
    """A kernel misses the capturing stream or syncs with the host, so replays return old data."""

    def fn(x, residual, w):
        return F.rms_norm(x + residual, (512,), w, 1e-6)

    def arguments():
        return rand(32, 512, dtype=BF16), rand(32, 512, dtype=BF16), rand(512, dtype=BF16)

    graphed = torch.cuda.make_graphed_callables(build(fn), tuple(a.requires_grad_() for a in arguments()))
    for _ in range(2):
        check(fn, *arguments(), grad=True, compiled=graphed)
