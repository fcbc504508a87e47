"""Gradients that meet in fp32 in eager meet in fp32 here. Summed in 16 bits, they overflow or lose what cancels."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, DEVICE, F16, build, rand
from tests.support.observe import fusing, without_inductor
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off

WIDTH = 64


def eye():
    return torch.eye(WIDTH, device=DEVICE)


def norm(x):
    return F.rms_norm(x, (WIDTH,), eps=1e-6)


def mlp(x, gate, up):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), eye())


def gradient(call, x, dtype, upstream):
    x = x.clone().requires_grad_()
    with torch.autocast(DEVICE, dtype=dtype):
        ys = call(x)
    torch.autograd.backward(ys, [each.to(dtype) for each in upstream])
    return x.grad


def assert_as_eager(fn, compiled, x, dtype, upstream, tolerance=1e-5):
    got, want = (gradient(call, x, dtype, upstream).double() for call in (compiled, fn))
    assert want.isfinite().all() and (got - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize("readers", [2, 4, 7])
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_many_linears_read_a_norm(dtype, readers):
    def fn(x):
        normed = norm(x)
        return [F.linear(normed, eye()) for _ in range(readers)]

    x, g = rand(32, WIDTH, scale=100), rand(32, WIDTH).clamp(-2, 2)
    small = [rand(32, WIDTH, scale=0.01) for _ in range(readers - 2)]
    upstream = [g * 3e4] * readers if dtype == F16 else [*small[:2], g, *small[2:], -g * 0.99]
    compiled = without_inductor(fn)
    with fusing("rms_norm", backward=True):
        assert_as_eager(fn, compiled, x, dtype, upstream)
    with kernels_switched_off():
        assert_as_eager(fn, compiled, x, dtype, upstream)


def test_one_matmul_reads_a_norm_twice():
    def fn(x):
        normed = norm(x)
        return [torch.mm(normed, normed)]

    x = eye() * 100  # its norm is 8 on the diagonal, so each of the two gradients is 48,000
    with fusing("rms_norm", backward=True):
        assert_as_eager(fn, without_inductor(fn), x, F16, [torch.full_like(x, 6e3)])


@pytest.mark.parametrize("mlps", [1, 2])
def test_gated_mlps_read_a_norm(mlps):
    """The norm makes the cast for them, and its backward kernel adds up what each of their linears sends."""

    def fn(x):
        normed = norm(x)
        return [mlp(normed, eye(), eye()) for _ in range(mlps)]

    x = 1 + rand(32, WIDTH, scale=0.1).clamp(-0.15, 0.15)
    with fusing("rms_norm", "linear+linear", backward=True) as report:
        assert_as_eager(fn, build(fn), x, F16, [torch.full_like(x, 4.5e4)] * mlps, tolerance=0.02)
    assert report.sites[0].variant["consumers"] == 2 * mlps


@pytest.mark.parametrize("gate_half", [0, 1])
@pytest.mark.parametrize("down", [False, True])
def test_halves_of_a_packed_weight_share_one_sum(gate_half, down):
    """Eager's one GEMM adds the two halves' gradients in fp32. Here each is past fp16's range, and they cancel."""

    def fn(x):
        halves = F.linear(x, torch.cat([8 * eye(), -8 * eye()][:: 1 - 2 * gate_half]), bias).chunk(2, -1)
        y = F.silu(halves[gate_half]) * halves[1 - gate_half]
        return [F.linear(y, eye()) if down else y]

    bias = torch.cat([torch.full((WIDTH,), value, device=DEVICE) for value in (8.0, 8.5)][:: 1 - 2 * gate_half])
    x = torch.zeros(32, WIDTH, device=DEVICE)
    with fusing("linear+linear" if down else "linear"):
        assert_as_eager(fn, without_inductor(fn), x, F16, [torch.full_like(x, 2e3)], tolerance=0.02)
