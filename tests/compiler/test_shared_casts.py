"""Gradients that meet at a widening cast are added in fp32, as in eager. In these they nearly cancel."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, F16, check, rand
from tests.support.formulas import quick_gelu, unit
from tests.support.observe import fusing, without_inductor


def beside_a_norm(x, residual):
    wide = x.float()
    return unit(wide) - wide


def beside_a_layer_norm(x, residual):
    wide = x.float()
    return F.layer_norm(wide, wide.shape[-1:]) - wide


def beside_quick_gelu(x, residual):
    wide = (x + 3).float()
    return (quick_gelu(wide) - wide).to(x.dtype)


def beside_a_vector_norm(x, residual):
    wide = x.float()
    return wide.norm(dim=-1) - wide.square().mean(-1) * 8


def after_a_view(x, residual):
    wide = x.view(2, -1, 256).float()
    return unit(wide) - wide


def after_an_add(x, residual):
    wide = (x + residual * 0.01).float()
    return unit(wide) - wide


def through_the_square(x, residual):
    wide = x.float()
    square = wide.square()
    return wide * torch.rsqrt(square.mean(-1, keepdim=True)) - square / (2 * wide.detach())


def between_two_norms(x, residual):
    wide = x.float()
    return unit(wide, 1e-6) - unit(wide, 1e-2)


def as_two_inputs(x, residual):
    wide = x.float()
    return unit(torch.add(wide, wide, alpha=-0.99)).to(x.dtype)


def of_a_weight(x, residual):
    wide = residual[0].float()
    return unit(x.detach()) * wide - unit(x.detach(), 1e-2) * wide


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("fn", "pattern"),
    [
        (beside_a_norm, "rms_norm"),
        (beside_a_layer_norm, "layer_norm"),
        (beside_quick_gelu, "quick_gelu"),
        (beside_a_vector_norm, "vector_norm"),
        (after_a_view, "rms_norm"),
        (after_an_add, "rms_norm"),
        (through_the_square, "rms_norm"),
        (between_two_norms, "rms_norm"),
        (as_two_inputs, "add+rms_norm"),
        (of_a_weight, "rms_norm"),
    ],
)
def test_the_op_reads_the_cast(fn, pattern, dtype):
    with fusing(pattern, backward=True):
        check(fn, rand(6, 256, dtype=dtype), rand(6, 256, dtype=dtype), grad=True, compiled=without_inductor(fn))


def test_with_no_gradient_from_the_other_reader_the_op_still_reads_past_the_cast():
    def detached(x, residual):
        wide = (x + residual).float()
        return unit(wide) - wide.detach()

    for fn, grad in ((after_an_add, False), (detached, True)):
        with fusing("add+rms_norm", backward=grad):
            check(fn, rand(6, 256, dtype=BF16), rand(6, 256, dtype=BF16), grad=grad, compiled=without_inductor(fn))


@pytest.mark.parametrize("is_written_twice", [False, True])
def test_a_norm_that_also_reads_the_narrow_tensor_is_still_found(is_written_twice):
    def fn(x, residual):
        total = x + residual
        wide = total.float()
        return (x + residual if is_written_twice else total) * wide.square().mean(-1, keepdim=True).rsqrt(), wide * 2

    with fusing("add+rms_norm", backward=True):
        check(fn, rand(6, 256, dtype=BF16), rand(6, 256, dtype=BF16), grad=True, compiled=without_inductor(fn))
