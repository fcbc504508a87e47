"""A factor that keeps a step in range is never cancelled against a later one."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import check, rand
from tests.support.observe import fusing, without_inductor

UP, DOWN = 2.0**60, 2.0**-40


def squares(x):
    return x.pow(2).mean(-1, keepdim=True)


SCALED = {
    "before the square": (lambda x: x * torch.rsqrt(squares(DOWN * x)) * DOWN, 1e20),
    "in one factor of the square": (lambda x: x * torch.rsqrt((x * DOWN * DOWN * x).mean(-1, True)) * DOWN, 1e20),
    "up": (lambda x: x / (squares(x * UP).sqrt() / UP), 1e-25),
    "by the width, before the sum": (lambda x: x * torch.rsqrt((x * x / 64).sum(-1, True)), 3e18),
    "before a sum": (lambda x: x / ((x * DOWN).square().sum(-1, True).sqrt() / DOWN), 1e20),
    "of a centred row": (lambda x: (c := x - x.mean(-1, True)) / (squares(c * DOWN).sqrt() / DOWN), 1e20),
    "of eps": (lambda x: x * torch.rsqrt(squares(x) * 1e30 + 1e-20) * 1e15, 0.0),
    "after the sum": (lambda x: x * torch.rsqrt(squares(x) * UP + 1e-6 * UP) * 2.0**30, 1e12),
    "around QuickGELU": (lambda x: x * UP * torch.sigmoid(1.702 * x) / UP, 1e25),
    "around SiLU": (lambda x: (y := F.linear(x, torch.eye(64).to(x))) * UP * torch.sigmoid(y) / UP, 1e25),
}


@pytest.mark.parametrize("name", SCALED)
def test_a_scale_that_cancels(name):
    fn, size = SCALED[name]
    check(fn, rand(24, 64, scale=size), compiled=without_inductor(fn))


def test_a_floor_whose_reciprocal_overflows():
    def fn(x):
        return F.normalize(x, dim=-1, eps=1e-44)

    with fusing():
        check(fn, rand(8, 64) * 0, compiled=without_inductor(fn))


def test_the_report_names_the_factor():
    with fusing() as report:
        without_inductor(SCALED["up"][0])(rand(8, 64))
    assert "changes their range" in report.near_misses[0].reason


def test_the_norm_of_a_scaled_tensor_is_still_fused():
    def fn(x):
        scaled = x * DOWN
        return scaled * torch.rsqrt(squares(scaled) + 1e-6)

    with fusing("rms_norm"):
        check(fn, rand(8, 64, scale=1e20), compiled=without_inductor(fn))
