"""The kernels against float64, through `vendorfuse.ops`, over each target's size classes."""

import pytest
import torch

from tests.support.compare import (
    BF16,
    DEVICE,
    F16,
    F32,
    INF,
    NAN,
    assert_matches,
    check,
    needs_gpu,
    rand,
    skip_unless_free_gib,
)
from tests.support.formulas import quick_gelu
from tests.support.observe import launches, sample
from vendorfuse import ops

# One for each branch of the launch heuristics, and both ends of the range of widths.
SHAPES = [
    (1, 1), (2100, 1), (70, 2), (33, 7), (600, 40), (1, 4096), (9, 1000), (70, 1152), (530, 2048), (3, 4097),
    (5, 8192), (300, 8200), (2, 16384), (3, 16385), (2, 65536), (2, 262144),
]  # fmt: skip


def formula(x, w, residual=None, offset=0.0):
    total = x if residual is None else x + residual
    wide = total.float()
    y = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    y = (y if w is None else y * (w.float() + offset)).to(x.dtype)
    return y if residual is None else (y, total)


def direct(x, w, residual=None):
    return ops.rms_norm(x, w, residual=residual)


def check_norm(*args, op=direct, reference=formula, grad=True):
    with launches() as ran:
        check(reference, *args, grad=grad, compiled=op)
    assert ran["rms_norm_forward"] == 1 and ran["rms_norm_backward"] == bool(grad)


def norm_cases():
    """The interpreter takes up to half a minute for each of those with many programs."""
    for case in sample(["sm90", "generic"], SHAPES, [BF16, F16, F32], [1, 0], every=7):
        is_slow = DEVICE == "cpu" and case.values[1] in ((530, 2048), (300, 8200))
        yield pytest.param(*case.values, marks=[*case.marks, *[pytest.mark.slow] * is_slow])


@pytest.mark.parametrize(("target", "shape", "dtype", "adds"), list(norm_cases()))
def test_norm(target, shape, dtype, adds, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", target)
    check_norm(rand(*shape, dtype=dtype), rand(shape[-1], dtype=dtype), *[rand(*shape, dtype=dtype)] * adds)


@needs_gpu
def test_the_width_that_sm90_reads_twice():
    check_norm(rand(4099, 8192, dtype=BF16), rand(8192, dtype=BF16))


@pytest.mark.smoke
@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "generic"])
def test_gemma_norm_with_an_fp32_weight(target, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", target)
    check_norm(
        rand(3, 200, 72, dtype=BF16), rand(72, scale=0.01), rand(3, 200, 72, dtype=BF16),
        op=lambda x, w, r: ops.gemma_rms_norm(x, w, residual=r), reference=lambda x, w, r: formula(x, w, r, 1.0),
    )  # fmt: skip


@pytest.mark.parametrize("grad", [False, (0,), (1,), (2,)])
def test_only_some_gradients(grad):
    check_norm(rand(9, 48), rand(48), rand(9, 48), grad=grad)


def test_no_weight():
    check_norm(rand(600, 48), None)


@pytest.mark.parametrize("result", [0, 1])
def test_gradient_of_one_result(result):
    args = rand(9, 48), rand(48), rand(9, 48)
    check(lambda *a: formula(*a)[result], *args, grad=True, compiled=lambda *a: direct(*a)[result])


VIEWS = {
    "padded rows": lambda t: t[..., :40],
    "misaligned": lambda t: t[..., 3:43],
    "every other column": lambda t: t[..., ::2],
    "some heads": lambda t: t[:, :, 1:3],
    "heads transposed": lambda t: t.transpose(1, 2),
    "columns transposed": lambda t: t.transpose(2, 3),
    "three row strides": lambda t: t[:, 1:, 1:],
}


@pytest.mark.parametrize("name", VIEWS)
def test_strided_rows(name):
    x, residual = (VIEWS[name](rand(2, 3, 5, 80, dtype=F16)) for _ in range(2))
    check_norm(x, rand(2 * x.shape[-1], dtype=F16)[::2], residual)
    check_norm(x, rand(x.shape[-1], dtype=F16))
    with launches() as ran:
        check(quick_gelu, x, grad=True, compiled=ops.quick_gelu)
    assert ran["quick_gelu"] == 2


@pytest.mark.parametrize("name", [name for name in VIEWS if name not in ("three row strides", "columns transposed")])
def test_strided_rows_are_not_copied(name):
    x = VIEWS[name](rand(2, 3, 5, 80))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.rms_norm(x, residual=x), ops.quick_gelu(x)
    calls = {event.name for event in profile.events()}
    assert "vendorfuse::rms_norm_forward" in calls and "aten::clone" not in calls


def test_nan_and_infinity_fall_where_eager_puts_them():
    x = rand(6, 40, dtype=BF16)
    x[0, 3], x[1, 0], x[2, 39], x[3] = NAN, INF, -INF, 0
    check_norm(x, rand(40, dtype=BF16), rand(6, 40, dtype=BF16))
    check(quick_gelu, x, grad=True, compiled=ops.quick_gelu)


@pytest.mark.parametrize(
    ("count", "dtype"), sample([1, 255, 16385, 2**21 + 3], [BF16, F16, F32], every=4 if DEVICE == "cpu" else 2)
)
def test_quick_gelu(count, dtype):
    with launches() as ran:
        check(quick_gelu, rand(count, dtype=dtype, scale=3), grad=True, compiled=ops.quick_gelu)
    assert ran["quick_gelu"] == 2


def test_quick_gelu_keeps_its_accuracy_in_the_fp32_tail():
    x = torch.arange(-40, 12, device=DEVICE)[:, None] + rand(52, 64, scale=0.1)
    check(quick_gelu, x, grad=True, compiled=ops.quick_gelu)


def test_two_runs_give_the_same_bits():
    x, w, dy = rand(700, 256).requires_grad_(), rand(256).requires_grad_(), rand(700, 256)
    first, second = (torch.autograd.grad(ops.rms_norm(x, w), (x, w), dy) for _ in range(2))
    assert all(map(torch.equal, first, second))


@needs_gpu
@pytest.mark.parametrize("width", [4096, 32768])
def test_more_than_2_to_the_31_elements_forward_and_backward(width):
    skip_unless_free_gib(40)
    x = torch.randn(2**31 // width + 8, width, dtype=BF16, device=DEVICE).requires_grad_()
    w = rand(width, dtype=BF16).requires_grad_()
    dy = torch.zeros_like(x)
    dy[-4:] = rand(4, width, dtype=BF16)

    def last_rows(fn, x, w):
        y = fn(x, w)
        dx, dw = torch.autograd.grad(y, (x, w), dy[-len(x) :].to(y.dtype), materialize_grads=True)
        return y.detach()[-4:].clone(), dx[-4:].clone(), dw

    for ours, plain in ((direct, formula), (lambda x, w: ops.quick_gelu(x), lambda x, w: quick_gelu(x))):
        with launches() as ran:
            got = last_rows(ours, x, w)
        assert sum(ran.values()) >= 2
        wanted = last_rows(plain, x[-4:], w), last_rows(plain, x[-4:].float(), w.float())
        for name, *results in zip(("y", "dx", "dw"), got, *wanted):
            assert_matches(name, *results)
