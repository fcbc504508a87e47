"""After an update in place between a forward and its backward, the gradients are eager's or autograd refuses."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, build, needs_gpu, rand
from tests.support.formulas import unit
from tests.support.observe import fusing


def rms(x, w, dims=-1):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(dims, keepdim=True) + 1e-6)).to(x.dtype)


def transposed(x, r, w):
    h = x.transpose(0, 1) + r.transpose(0, 1)
    return rms(h, w), h


def two_axes(x, r, w):
    h = x.unflatten(-1, (8, 8)) + r.unflatten(-1, (8, 8))
    return rms(h, w.view(8, 8), (-2, -1)), h


def viewed_later(x, r, w):
    h = x + r
    return rms(h, w), h[:, 1:].transpose(0, 1)


def plain(x, r, w):
    h = x + r
    return rms(h, w), h


def leaves():
    torch.manual_seed(0)
    return [rand(*shape, dtype=BF16).requires_grad_() for shape in ((2, 8, 64), (2, 8, 64), (64,))]


def gradients(call, overwrite):
    """`overwrite` takes the inputs and the outputs."""
    x, r, w = leaves()
    inputs = x * 1, r * 1, w * 1
    outputs = call(*inputs)
    loss = sum((output * rand(*output.shape, dtype=BF16)).sum() for output in outputs)
    with torch.no_grad():
        overwrite(inputs, outputs)
    return [grad.double() for grad in torch.autograd.grad(loss, (x, w))]


def assert_right_or_refused(fn, compiled, overwrite, calls=2):
    want = gradients(fn, overwrite)
    for _ in range(calls):  # the first finds out what is saved
        try:
            got = gradients(compiled, overwrite)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(got, want))
    got = gradients(compiled, lambda *_: None)
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(got, want))


@pytest.mark.parametrize("fn", [transposed, two_axes, viewed_later, plain])
def test_the_returned_sum_is_overwritten(fn):
    with fusing("add+rms_norm", backward=True):
        assert_right_or_refused(fn, build(fn), lambda _, outputs: outputs[1].add_(3))


@needs_gpu
def test_the_returned_sum_is_overwritten_under_cuda_graphs():
    with fusing("add+rms_norm", backward=True):
        compiled = build(plain, mode="reduce-overhead")
        for _ in range(3):
            gradients(compiled, lambda *_: None)
        assert_right_or_refused(plain, compiled, lambda _, outputs: outputs[1].add_(3))


def heads(x, r, w):
    n = (unit(x.view(2, 8, 4, 16)).to(x.dtype) * w[:16]).transpose(1, 2)
    cos, sin = r.detach()[:, None, :, :16], r.detach()[:, None, :, 16:32]
    return (n * cos + torch.cat((-n[..., 8:], n[..., :8]), -1) * sin,)


def quick_gelu(x, r, w):
    wide = x.transpose(0, 1).float()
    return (wide * torch.sigmoid(1.702 * wide), w * 2)


READ_THEIR_INPUT = {
    "rms_norm": lambda x, r, w: (rms(x.transpose(0, 1), w),),
    "rms_norm+rope": heads,
    "quick_gelu": quick_gelu,
    "vector_norm": lambda x, r, w: (x.transpose(0, 1).float().norm(3, dim=-1), w * 2),
    "rms_norm+gate": lambda x, r, w: (rms(r.transpose(0, 1), w) * F.silu(x.transpose(0, 1).float()),),
}


@pytest.mark.parametrize("pattern", READ_THEIR_INPUT)
def test_an_input_is_overwritten(pattern):
    """Eager has saved a float32 copy of it."""
    fn = READ_THEIR_INPUT[pattern]
    with fusing(pattern, backward=True):
        assert_right_or_refused(fn, build(fn), lambda inputs, _: inputs[0].add_(3))


def test_inductor_saves_an_output_with_nothing_fused():
    def fn(x, r, w):
        logits = F.linear(x, r[0] * w)
        return logits.float().log_softmax(-1), logits

    with fusing():
        assert_right_or_refused(fn, build(fn), lambda _, outputs: outputs[1].mul_(3))


def test_the_check_keeps_nothing_past_the_backward():
    x, r, w = leaves()
    given = x * 1
    (y,) = build(READ_THEIR_INPUT["rms_norm"])(given, r, w)
    alive = weakref.ref(given)
    y.sum().backward()
    del given
    gc.collect()
    assert alive() is None and y.grad_fn is not None
