"""`vendorfuse.ops` as a user calls it."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, DEVICE, F16, F64, check, rand, without_recompiling
from tests.support.formulas import quick_gelu
from tests.support.observe import launches
from vendorfuse import ops


def direct(x, r, w):
    y, total = ops.rms_norm(x, w, 1e-5, r)
    return ops.quick_gelu(ops.gemma_rms_norm(y, w)), total


def plain(x, r, w):
    total = x + r
    y = F.rms_norm(total, w.shape, w, 1e-5)
    return quick_gelu(F.rms_norm(y.float(), w.shape, 1 + w.float(), 1e-6).to(x.dtype)), total


def arguments(rows=6, dtype=BF16):
    return rand(rows, 64, dtype=dtype), rand(rows, 64, dtype=dtype), rand(64, dtype=dtype)


@pytest.mark.smoke
@pytest.mark.parametrize("backend", ["vendorfuse", "inductor", "aot_eager"])
def test_compiled_without_a_graph_break(backend):
    compiled = torch.compile(direct, backend=backend, fullgraph=True, dynamic=True)
    with launches() as ran:
        check(plain, *arguments(), grad=True, compiled=compiled)
        check(plain, *arguments(50), grad=True, compiled=without_recompiling(compiled))
    assert (ran["rms_norm_forward"], ran["rms_norm_backward"], ran["quick_gelu"]) == (4, 4, 4)


def test_rounds_once_as_torch_does():
    x, r, w = arguments(64)
    y, total = ops.rms_norm(x, w, residual=r)
    assert torch.equal(total, x + r)
    assert (y != F.rms_norm(total, (64,), w, 1e-6)).float().mean() < 0.002


def test_the_sum_takes_the_dtype_of_x():
    x, _, w = arguments()
    residual = rand(6, 64)
    y, total = ops.rms_norm(x, w, residual=residual)
    assert y.dtype == BF16 and torch.equal(total, (x + residual).to(BF16))


@pytest.mark.parametrize(("target", "dtype", "rows"), [("cpu", BF16, 6), ("sm90", F64, 6), ("sm90", BF16, 0)])
def test_the_reference_serves_where_no_kernel_applies(target, dtype, rows, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", target)
    with launches() as ran:
        fn = (lambda x, r, w: F.rms_norm(x + r, (64,), w, 1e-6)) if dtype == F64 else plain
        ours = (lambda x, r, w: ops.rms_norm(x, w, residual=r)[0]) if dtype == F64 else direct
        check(fn, *arguments(rows, dtype), grad=True, compiled=ours)
    assert not ran


def test_second_derivatives():
    def penalty(fn):
        def call(x, r, w):
            grads = torch.autograd.grad(sum(t.sin().sum() for t in fn(x, r, w)), (x, w), create_graph=True)
            return torch.autograd.grad(sum(g.square().sum() for g in grads), (x, r, w))

        return call

    args = [t.requires_grad_() for t in arguments(dtype=torch.float32)]
    torch.testing.assert_close(penalty(direct)(*args), penalty(plain)(*args), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorised_jacobian(strategy):
    x, r, w = arguments(2, torch.float32)

    def jacobian(fn):
        return torch.autograd.functional.jacobian(lambda x: fn(x, r, w), x, vectorize=True, strategy=strategy)

    torch.testing.assert_close(jacobian(direct), jacobian(plain), rtol=1e-4, atol=1e-5)


def test_torch_func():
    x, r, w = arguments(dtype=torch.float32)
    each_row = [torch.vmap(torch.func.grad(lambda x, r, fn=fn: fn(x, r, w)[0].sum()))(x, r) for fn in (direct, plain)]
    torch.testing.assert_close(*each_row)


OUTS = {
    "in place": lambda t: (t, t),
    "strided in place": lambda t: (t[:, 1::2], t[:, 1::2]),
    "into a transpose": lambda t: (t[:8, :6].t().clone(), t[:6, :8]),
    "overlapping": lambda t: (t[:-1], t[1:]),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", OUTS)
def test_quick_gelu_out(name, compiled):
    def ours(t):
        x, out = OUTS[name](t)
        assert ops.quick_gelu(x, out=out) is out
        return ()

    def expected(t):
        x, out = OUTS[name](t)
        out.copy_(quick_gelu(x))
        return ()

    with launches() as ran:
        fn = torch.compile(ours, backend="vendorfuse", fullgraph=True) if compiled else ours
        check(expected, rand(40, 600, dtype=F16), compiled=fn)
    assert ran["quick_gelu"] == 1


def test_quick_gelu_in_place_is_differentiable():
    check(lambda x: quick_gelu(x * 2), rand(5, 40), grad=True, compiled=lambda x: ops.quick_gelu(h := x * 2, out=h))


def test_autograd_notices_an_overwritten_tensor():
    x, w = rand(5, 40), rand(40).requires_grad_()
    loss = (x * w).sum()
    ops.quick_gelu(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.rms_norm(x, x[0, :7]), ValueError, r"weight has shape \(7,\); expected \(8,\)"),
        (lambda x: ops.rms_norm(x, residual=x[:1]), ValueError, r"residual has shape \(1, 8\)"),
        (lambda x: ops.rms_norm(x[0, 0]), ValueError, r"x has shape \(\)"),
        (lambda x: ops.rms_norm(x.int()), TypeError, "x has dtype torch.int32"),
        (lambda x: ops.rms_norm(x, x[0].long()), TypeError, "weight has dtype torch.int64"),
        (lambda x: ops.rms_norm(x, x[0].to("meta")), ValueError, f"weight is on device meta, but x is on {DEVICE}"),
        (lambda x: ops.rms_norm(x, x[0], x), TypeError, "eps must be a number"),
        (lambda x: ops.gemma_rms_norm(x, None), TypeError, "weight must be a tensor"),
        (lambda x: ops.quick_gelu([1.0]), TypeError, "x must be a tensor, not list"),
        (lambda x: ops.quick_gelu(x, out=x.half()), TypeError, "out has dtype torch.float16"),
        (lambda x: ops.quick_gelu(x, out=x.t()), ValueError, r"out has shape \(8, 4\)"),
        (lambda x: ops.quick_gelu(x, out=x[0].expand(4, 8)), ValueError, "share one address"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(rand(4, 8))


def test_unknown_target_is_named(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "tpu")
    with pytest.raises(ValueError, match=r"'tpu'.*sm90"):
        ops.quick_gelu(rand(4))
