"""Programs that went wrong under default settings. Each passes when the backend behaves as eager and Inductor do.

Where a case needs a large shape to be chosen by default, it runs small and forced on the CPU.
"""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, DEVICE, F16, build, check, rand

pytestmark = pytest.mark.usefixtures("as_users_run")


def rms(x, w, dims=-1):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(dims, keepdim=True) + 1e-6)).to(x.dtype)


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


@pytest.mark.fuses
def test_returned_sum_is_updated_in_place_before_the_backward():
    """The gradients are eager's, or autograd refuses. They were off by 45% to 210%, silently."""

    def fn(x, r, w):
        h = x.transpose(0, 1) + r.transpose(0, 1)
        return rms(h, w), h

    def gradient(call):
        torch.manual_seed(0)
        x, r, w = (rand(*shape, dtype=BF16).requires_grad_() for shape in ((2, 8, 64), (2, 8, 64), (64,)))
        y, h = call(x, r, w)
        h += 3 * y
        (h * rand(8, 2, 64, dtype=BF16)).sum().backward()
        return w.grad

    try:
        got = gradient(build(fn))
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        assert relative_error(got, gradient(fn)) < 0.02


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.fuses
def test_four_linears_read_a_norm_under_autocast(dtype):
    """Their gradients meet in fp32. Summed in 16 bits, large ones gave NaN and cancelling ones lost 16%."""

    def fn(x, w, matrices):
        normed = F.rms_norm(x, (64,), w, 1e-6)
        return [F.linear(normed, matrix) for matrix in matrices]

    def gradient(call):
        torch.manual_seed(0)
        x, g = rand(32, 64, scale=100).requires_grad_(), rand(32, 64).clamp(-2, 2)
        upstream = [g * 2e4] * 4 if dtype == F16 else [g, g * 0, rand(32, 64, scale=0.01), -g]
        with torch.autocast(DEVICE, dtype=dtype):
            ys = call(x, torch.ones(64, device=DEVICE), [torch.eye(64, device=DEVICE) for _ in range(4)])
        torch.autograd.backward(ys, [each.to(dtype) for each in upstream])
        return x.grad

    assert relative_error(gradient(build(fn)), gradient(fn)) < 1e-5


@pytest.mark.fuses
def test_gated_mlp_under_autocast_with_a_loss_scale():
    """The input's two gradients meet in fp32. Summed in fp16 they gave infinity."""
    rows, width, inner = (4096, 2048, 8192) if DEVICE == "cuda" else (32, 64, 64)

    def fn(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    def gradient(call):
        x = torch.full((rows, width), 4.0, device=DEVICE, requires_grad=True)
        matrices = [torch.eye(*shape, device=DEVICE) for shape in ((inner, width), (inner, width), (width, inner))]
        with torch.autocast(DEVICE, dtype=F16):
            y = call(x * 1, *matrices)
        y.backward(torch.full_like(y, 1e4))
        return x.grad

    assert relative_error(gradient(build(fn)), gradient(fn)) < 0.01


@pytest.mark.parametrize("size, factor", [(1e20, 2.0**-40), (1e-25, 2.0**60)])
def test_norm_that_scales_before_squaring(size, factor):
    """The scale keeps the squares in range. Cancelled by the algebra, it left zeros or infinities."""
    check(lambda x: x / ((x * factor).pow(2).mean(-1, keepdim=True).sqrt() / factor), rand(8, 64, scale=size))


@pytest.mark.fuses(only_forced=True)
def test_rotary_table_viewed_with_and_without_a_gradient():
    """The two views were taken for one, and the table's gradient was dropped."""

    def fn(x, w, table, sin):
        with torch.no_grad():
            frozen = table.float()[None]
        a, b = F.rms_norm(x, (16,), w, 1e-6).chunk(2, -1)
        return torch.cat((a * frozen - b * sin, b * table.float()[None] + a * sin), -1)

    check(fn, *(rand(*shape, dtype=BF16) for shape in ((1, 2, 4, 16), (16,), (2, 1, 8))), rand(2, 1, 8), grad=(0, 1, 2))


@pytest.mark.fuses
def test_aot_compile(tmp_path):
    """It raised that the compiled function cannot be serialised, even with nothing to fuse."""
    x, w = rand(8, 64), rand(64)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        build(rms).aot_compile(((x, w, -1), {})).save_compiled_function(str(tmp_path / "saved"))
        with open(tmp_path / "saved", "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    torch.testing.assert_close(loaded(x, w, -1), rms(x, w))
