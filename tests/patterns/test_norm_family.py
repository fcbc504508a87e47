"""The row kernel's options as graphs spell them: LayerNorm, normalising, branches, gates and groups."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, INF, NAN, check, rand, without_recompiling
from tests.support.formulas import gemma_norm, rms_norm, unit
from tests.support.observe import check_fused, fusing, lowered, sample, share_of_other_bits, without_inductor


def layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b)


def mean(x):
    return x.mean(-1, keepdim=True)


def centred_twice(x, r, w, b):
    """As Cohere writes it."""
    h = x.float()
    centre = mean(h)
    variance = mean((h - centre).pow(2))
    return (w.float() * ((h - centre) * torch.rsqrt(variance + 1e-5))).to(x.dtype)


def never_upcast(x, r, w, b):
    centred = x - mean(x)
    return w * (centred / torch.sqrt(mean(centred.pow(2)) + 1e-5)) + b


def from_var_mean(x, r, w, b):
    variance, centre = torch.var_mean(x.float(), -1, keepdim=True, correction=0)
    return torch.addcmul(b, ((x.float() - centre) * torch.rsqrt(variance + 1e-5)).to(x.dtype).float(), w).to(x.dtype)


def from_var(x, r, w, b):
    h = x.float()
    return ((h - mean(h)) / (h.var(-1, keepdim=True, unbiased=False) + 1e-5).sqrt()).to(x.dtype) * (w + 1) + b


def added(norm, branch=lambda x, b: x):
    def fn(x, r, w, b):
        total = r + branch(x, b)
        return norm(total, w, b), total

    return fn


def in_groups(h, w, dtype):
    """As Zamba2 writes it."""
    return w * unit(h.view(*h.shape[:-1], 4, h.shape[-1] // 4)).view(h.shape).to(dtype)


def heads(x):
    return x.unflatten(-1, (4, -1))


def rms(h, w, b):
    return rms_norm(h, w)


# Each takes x, a second tensor of its shape, and two of one value a column.
CASES = {
    "layer norm": ("layer_norm", lambda x, r, w, b: layer_norm(x, w, b)),
    "layer norm, bare": ("layer_norm", lambda x, r, w, b: layer_norm(x, None, None)),
    "layer norm, bias only": ("layer_norm", lambda x, r, w, b: layer_norm(x, None, b)),
    "layer norm, upcast": ("layer_norm", lambda x, r, w, b: layer_norm(x.float(), w.float(), None).to(x.dtype)),
    "layer norm, two dims": ("layer_norm", lambda x, r, w, b: F.layer_norm(heads(x), (4, 24), heads(w), heads(b))),
    "centred twice": ("layer_norm", centred_twice),
    "centred per head": ("layer_norm", lambda x, r, w, b: centred_twice(heads(x), r, heads(w), b)),
    "never upcast": ("layer_norm", never_upcast),
    "var_mean": ("layer_norm", from_var_mean),
    "var": ("layer_norm", from_var),
    "add, layer norm": ("add+layer_norm", added(layer_norm)),
    "add, layer norm, sum unread": ("add+layer_norm", lambda x, r, w, b: layer_norm(x + r, w, b)),
    "add, centred twice": ("add+layer_norm", lambda x, r, w, b: centred_twice(x + r, r, w, b)),
    "normalize": ("vector_norm", lambda x, r, w, b: F.normalize(x, dim=-1)),
    "normalize, p=1": ("vector_norm", lambda x, r, w, b: F.normalize(x, 1, dim=-1)),
    "normalize, p=2.5": ("vector_norm", lambda x, r, w, b: F.normalize(x.float(), 2.5, dim=-1)),
    "normalize, middle dim": ("vector_norm", lambda x, r, w, b: F.normalize(x)),
    "normalize, floor reached": ("vector_norm", lambda x, r, w, b: F.normalize(x, dim=-1, eps=300)),
    "over its norm": ("vector_norm", lambda x, r, w, b: x / x.norm(dim=-1, keepdim=True)),
    "over its norm, weighted": ("vector_norm", lambda x, r, w, b: x / x.norm(dim=-1, keepdim=True) * w),
    "over its norm and eps": ("vector_norm", lambda x, r, w, b: x * (1 / (x.norm(dim=-1) + 0.5)).unsqueeze(-1)),
    "over a root": ("vector_norm", lambda x, r, w, b: x / x.float().pow(2).sum(-1, True).pow(0.5)),
    "l2 with eps inside": ("vector_norm", lambda x, r, w, b: x * torch.rsqrt((x * x).sum(-1, True) + 1e-6)),
    "add, normalize": ("add+vector_norm", added(lambda h, w, b: F.normalize(h, dim=-1))),
    "norm, add, norm": ("rms_norm+add+rms_norm", added(lambda h, w, b: gemma_norm(h, w), gemma_norm)),
    "norm, scale, add, norm": ("rms_norm+add+rms_norm", added(rms, lambda x, b: rms_norm(x, b, 0.1) * 0.3)),
    "bare norm, add, layer norm": ("rms_norm+add+layer_norm", added(layer_norm, lambda x, b: unit(x).to(x.dtype))),
    "scaled branch": ("add+rms_norm", added(rms, lambda x, b: x * 0.22)),
    "divided branch": ("add+rms_norm", lambda x, r, w, b: rms_norm(x / 4 + r, w)),
    "alpha": ("add+rms_norm", lambda x, r, w, b: rms_norm(torch.add(r, x, alpha=-2), w)),
    "layer scale": ("add+layer_norm", added(layer_norm, lambda x, b: b * x)),
    "gate first": ("gate+rms_norm", lambda x, r, w, b: w * unit(x.float() * F.silu(r.float())).to(x.dtype)),
    "gate first, never upcast": ("gate+rms_norm", lambda x, r, w, b: rms_norm(F.silu(r) * x, w)),
    "gate first, groups": ("gate+rms_norm", lambda x, r, w, b: in_groups(x.float() * F.silu(r.float()), w, x.dtype)),
    "gated normalize": ("gate+vector_norm", lambda x, r, w, b: F.normalize(x.float() * F.silu(r.float()), dim=-1)),
    "gate after": ("rms_norm+gate", lambda x, r, w, b: (rms_norm(x, w) * nn.SiLU()(r.float())).to(x.dtype)),
    "gate after, no weight": ("rms_norm+gate", lambda x, r, w, b: unit(x) * (r.float() * r.float().sigmoid())),
    "gate after, flat": ("rms_norm+gate", lambda x, r, w, b: rms_norm(x.view(-1, 96), w) * F.silu(r.view(-1, 96))),
    "gate after heads": ("rms_norm+gate", lambda x, r, w, b: rms_norm(heads(x), w[:24]).flatten(-2) * F.silu(r)),
    "sigmoid gate": ("rms_norm+gate", lambda x, r, w, b: torch.sigmoid(r) * rms_norm(x, w)),
    "gate after, groups": ("rms_norm+gate", lambda x, r, w, b: in_groups(x, w, x.dtype) * F.silu(r)),
    "gated layer norm": ("layer_norm+gate", lambda x, r, w, b: layer_norm(x, w, b) * F.silu(r)),
    "groups": ("rms_norm", lambda x, r, w, b: in_groups(x, w, x.dtype)),
    "a weight for each head": ("rms_norm", lambda x, r, w, b: rms_norm(heads(x), heads(w))),
    "add, groups": ("add+rms_norm", added(lambda h, w, b: in_groups(h, w, h.dtype))),
}  # fmt: skip
ONE_OF_EACH = [
    "add, layer norm", "normalize", "norm, add, norm", "layer scale", "gate first, groups", "gated layer norm",
    "centred per head", "scaled branch",
]  # fmt: skip


def arguments(*shape, dtype=BF16):
    return *(rand(*shape, dtype=dtype) + 0.5 for _ in range(2)), *(rand(shape[-1], dtype=dtype) for _ in range(2))


@pytest.mark.parametrize(("name", "dtype"), sample(CASES, [BF16, F32, F16], every=3))
def test_found_and_right(name, dtype):
    patterns, fn = CASES[name]
    check_fused(fn, patterns, *arguments(2, 40, 96, dtype=dtype), grad=True)


@pytest.mark.parametrize("name", [name for name in CASES if name != "var_mean"])
def test_rounds_where_the_graph_rounds(name):
    assert share_of_other_bits(CASES[name][1], *arguments(4, 8, 96)) < 0.01


@pytest.mark.parametrize(("name", "grad"), sample(ONE_OF_EACH, [True, False], every=4))
def test_through_inductor(name, grad):
    patterns, fn = CASES[name]
    check_fused(fn, patterns, *arguments(2, 40, 96), grad=grad, inductor=True)


SIZES = [("sm90", (1, 4)), ("sm90", (700, 72)), ("sm90", (3, 16384)), ("sm90", (2, 70000)), ("generic", (5, 20000))]


@pytest.mark.parametrize(("name", "size"), sample(ONE_OF_EACH, SIZES, every=6))
@pytest.mark.slow
def test_size_classes(name, size, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", size[0])
    patterns, fn = CASES[name]
    check_fused(fn, patterns, *arguments(2, *size[1]), grad=True)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_other_row_counts_do_not_recompile(name):
    patterns, fn = CASES[name]
    compiled = without_inductor(fn, dynamic=True)
    with fusing(patterns, backward=True):
        check(fn, *arguments(3, 7, 96, dtype=F32), grad=True, compiled=compiled)
        check(fn, *arguments(2, 33, 96, dtype=F32), grad=True, compiled=without_recompiling(compiled))


@pytest.mark.parametrize(("name", "wanted"), sample(ONE_OF_EACH[2:6], [0, 1, 2, 3], every=1))
def test_one_gradient_alone(name, wanted):
    patterns, fn = CASES[name]
    with fusing(patterns):
        args = arguments(2, 40, 96, dtype=F32)
        check(
            fn, *args, grad=(wanted,) if (name, wanted) != (ONE_OF_EACH[4], 3) else False, compiled=without_inductor(fn)
        )


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_second_derivatives(name):
    def penalty(fn, args):
        results = fn(*args)
        loss = sum(result.sin().sum() for result in (results if isinstance(results, tuple) else [results]))
        grads = torch.autograd.grad(loss, args, create_graph=True, materialize_grads=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), args, materialize_grads=True)

    patterns, fn = CASES[name]
    args = [t.requires_grad_() for t in arguments(2, 3, 96, dtype=F32)]
    with fusing(patterns):
        got = penalty(without_inductor(fn), args)
    torch.testing.assert_close(got, penalty(fn, args), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["add, layer norm", "normalize", "normalize, p=1", "over a root", "gate first"])
def test_zero_rows_nan_and_infinity(name):
    x, *rest = arguments(1, 6, 96, dtype=F32)
    x[0, 0], x[0, 1, 3], x[0, 2, 95] = 0, NAN, -INF
    check_fused(CASES[name][1], CASES[name][0], x, *rest)


@pytest.mark.parametrize("root", [lambda x: x.norm(dim=-1, keepdim=True), lambda x: x.pow(2).sum(-1, True).sqrt()])
def test_a_zero_row_keeps_its_own_gradient(root):
    """Finite for torch's norm, and NaN for a root written by hand."""
    x = rand(4, 48)
    x[1] = 0
    check_fused(lambda x: x / root(x).clamp(min=1e-6), "vector_norm", x, grad=True)


@pytest.mark.parametrize("width", [96, 20000])
def test_layer_norm_far_from_zero(width):
    """The variance as mean(x * x) - mean(x) ** 2 would cancel."""
    x, _, w, b = arguments(6, width, dtype=F32)
    check_fused(layer_norm, "layer_norm", x + 1000, w, b, grad=True)


def test_one_learnt_scale_on_the_branch():
    """Its gradient is a single long sum, which is too small a sample of eager's error for the usual rule."""
    fn, args = added(rms, lambda x, b: x * b[0]), [t.requires_grad_() for t in arguments(2, 40, 96, dtype=F32)]
    check_fused(fn, "add+rms_norm", *args, grad=(0, 1, 2))
    got, eager = (torch.autograd.grad(call(*args)[0].sin().sum(), args[3]) for call in (without_inductor(fn), fn))
    torch.testing.assert_close(got, eager, rtol=1e-4, atol=1e-4)


def test_layer_norm_under_autocast():
    def fn(x, r, w, b):
        with torch.autocast(DEVICE, BF16):
            return F.linear(layer_norm(x + r, w, b), r[0].float()), x + r

    x, r, _, _ = arguments(2, 40, 96)
    with fusing("add+layer_norm"):
        check(fn, x, r, rand(96), rand(96))


def test_the_inverse_rms_is_stored_for_another_reader(unforced):
    def fn(x, r, w, b):
        total = (x + r).float()
        scale = torch.rsqrt(mean(total * total) + 1e-5)
        return (total * scale * w).to(x.dtype), scale.to(x.dtype)

    args = arguments(2, 5, 96)
    assert lowered(vendorfuse.explain(fn, "sm90")(*args)) == ["add+rms_norm"]
    check_fused(fn, "add+rms_norm", *args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        without_inductor(fn)(*args)
    assert "aten::rsqrt" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("wanted", [1, 2])
def test_a_narrow_inverse_rms_leaves_the_gradients_alone(wanted):
    def fn(x, r, w, b):
        scale = torch.rsqrt(mean(x * x) + 1e-6)
        return x * scale * w * F.silu(r), scale.bfloat16().float()

    args = arguments(2, 20, 96, dtype=F32)
    check_fused(fn, "rms_norm+gate", *args, grad=(wanted,))
    args[wanted].requires_grad_()
    (_, got), (_, eager) = without_inductor(fn)(*args), fn(*args)
    assert not got.requires_grad and torch.equal(got, eager)


def test_a_broadcast_terms_gradient_is_summed_before_it_is_rounded():
    def fn(x, term):
        return F.layer_norm(x + term, (16,))

    x, term, tiny = rand(1, 16).repeat(256, 1), rand(16, dtype=F16).requires_grad_(), rand(16).expand(256, 16) * 1e-8
    with fusing("add+layer_norm", backward=True):
        (got,), (eager,) = (torch.autograd.grad(call(x, term), term, tiny) for call in (without_inductor(fn), fn))
    assert eager.any()
    torch.testing.assert_close(got, eager, rtol=0, atol=1e-7)


def branch_read_twice(x, r, w, b):
    branch = gemma_norm(x, b)
    return gemma_norm(r + branch, w), branch


def gated_product_read_twice(x, r, w, b):
    product = x * F.silu(r)
    return rms_norm(product, w), product


@pytest.mark.parametrize(
    ("fn", "disabled", "expected"),
    [
        (branch_read_twice, "", ["rms_norm", "add+rms_norm"]),
        (gated_product_read_twice, "", ["rms_norm"]),
        (lambda x, r, w, b: rms_norm(F.silu(x) * x, w), "", ["rms_norm"]),
        (lambda x, r, w, b: rms_norm(x, w) * F.silu(r[:, :1]), "", ["rms_norm"]),
        (lambda x, r, w, b: rms_norm(x, w) * F.gelu(r), "", ["rms_norm"]),
        (lambda x, r, w, b: unit(x - mean(r)), "", ["rms_norm"]),
        (lambda x, r, w, b: unit(x - x.mean(0, keepdim=True)), "", ["rms_norm"]),
        (lambda x, r, w, b: (x - mean(x)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(), "", []),
        (lambda x, r, w, b: r / x.norm(dim=-1, keepdim=True), "", ["vector_norm"]),
        (lambda x, r, w, b: x / x.norm(dim=-1), "", ["vector_norm"]),
        (lambda x, r, w, b: rms_norm(x, w) * 48**-0.5, "", ["rms_norm"]),
        (CASES["norm, add, norm"][1], "add", ["rms_norm", "rms_norm"]),
        (CASES["gate after"][1], "gate", ["rms_norm"]),
        (CASES["add, layer norm"][1], "layer_norm", []),
        (CASES["normalize"][1], "vector_norm", []),
    ],
)
def test_only_what_fits_is_fused(fn, disabled, expected, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_DISABLE", disabled)
    with fusing(*expected) as report:
        check(fn, *arguments(48, 48, dtype=F32), grad=True, compiled=without_inductor(fn))
    assert lowered(report) == expected
