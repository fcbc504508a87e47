"""Every way of writing a pattern is found, and look-alikes are not."""

import pytest
import torch
import torch.nn.functional as F
from torch import rsqrt, sigmoid

import vendorfuse
from tests.support.compare import BF16, F16, F32, build, check, rand
from tests.support.formulas import unit
from tests.support.observe import check_fused, fusing, lowered, sample, without_inductor

N = 96


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def t5(x, w):
    x = x * rsqrt(mean_square(x.to(torch.float32)) + 1e-6)
    return w * (x.to(w.dtype) if w.dtype in (F16, BF16) else x)


def in_groups(x, w):
    return (unit(x.unflatten(-1, (3, -1))).flatten(-2) * (1 + w.float())).type_as(x)


def flattened(x, w):
    return w * unit(x.view(-1, x.shape[-1])).view(x.shape).to(x.dtype)


def in_place_steps(x, w):
    wide = x.float()
    y = wide * mean_square(wide).add_(1e-6).rsqrt_()
    y *= w
    return y.to(x.dtype)


NORMS = {
    "llama": lambda x, w: w * unit(x).to(x.dtype),
    "gemma": lambda x, w: (unit(x) * (1.0 + w.float())).type_as(x),
    "olmo2": lambda x, w: (w * unit(x)).to(x.dtype),
    "t5": t5,
    "no weight": lambda x, w: unit(x).to(x.dtype),
    "weight upcast": lambda x, w: (w.to(torch.float32) * unit(x)).to(x.dtype),
    "weight downcast": lambda x, w: w.to(x.dtype) * unit(x).to(x.dtype),
    "power": lambda x, w: (x.float() * torch.pow(mean_square(x.float()) + 1e-6, -0.5) * w.float()).type_as(x),
    "in groups": in_groups,
    "scale rounded": lambda x, w: w * (x * rsqrt(mean_square(x.float()) + 1e-6).to(x.dtype)),
    "division": lambda x, w: (x.float() / torch.sqrt(mean_square(x.float()) + 1e-6)).to(x.dtype) * w,
    "weight first": lambda x, w: ((w * x) * rsqrt(mean_square(x.float()) + 1e-6)).to(x.dtype),
    "one plus before upcast": lambda x, w: (unit(x) * (1 + w).float()).to(x.dtype),
    "never upcast": lambda x, w: x * rsqrt(mean_square(x) + 1e-6) * w,
    "never upcast, divided": lambda x, w: x / (mean_square(x) + 1e-3).sqrt() * w,
    "functional": lambda x, w: F.rms_norm(x, (N,), w, 1e-5),
    "functional, default eps": lambda x, w: F.rms_norm(x, (N,)),
    "two dims": lambda x, w: F.rms_norm(x.unflatten(-1, (8, 12)), (8, 12), w.view(8, 12), 1e-5),
    "sum over width": lambda x, w: x.float() * rsqrt((x.float() * x.float()).sum(-1, True) / x.shape[-1] + 1e-6),
    "unsqueezed": lambda x, w: x * (1 / torch.sqrt(1e-6 + x.float().square().mean(2)))[..., None] * w[None, None],
    "reciprocal": lambda x, w: x.float().mul(x.float().abs().pow(2).mean(-1, True).add(0.5).sqrt().reciprocal()),
    "vector norm": lambda x, w: x / (x.float().norm(2, dim=-1, keepdim=True) * N**-0.5) * w,
    "root of width": lambda x, w: x.float() * N**0.5 * rsqrt(x.float().pow(2).sum(-1, True) + 1e-4),
    "eps inside the mean": lambda x, w: x.float() * rsqrt((x.float() ** 2 + 1e-2).mean(-1, True)),
    "expanded": lambda x, w: x.float() * rsqrt(mean_square(x.float()) + 1e-6).expand_as(x) * w.expand_as(x),
    "distributed gain": lambda x, w: torch.addcmul(n := unit(x), n, w.float()),
    "flattened": flattened,
    "in-place steps": in_place_steps,
}

GELUS = {
    "plain": lambda x: x * sigmoid(1.702 * x),
    "swapped": lambda x: (x * 1.702).sigmoid() * x,
    "upcast": lambda x: (x.float() * F.sigmoid(1.702 * x.float())).to(x.dtype),
    "exponential": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "reciprocal": lambda x: x * (torch.exp(-x * 1.702) + 1.0).reciprocal(),
    "silu": lambda x: F.silu(1.702 * x) / 1.702,
    "tanh": lambda x: 0.5 * x * (1 + torch.tanh(0.851 * x)),
    "divided slope": lambda x: x * torch.special.expit(x / (1 / 1.702)),
    "in-place steps": lambda x: x.mul(1.702).sigmoid_() * x,
}


def glu(x, y):
    gate, up = x[..., ::2].clamp(max=7.0), x[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * sigmoid(gate * 1.702))


LOOKALIKES = {
    "unbiased": (lambda x, y: x * rsqrt(x.pow(2).sum(-1, True) / (N - 1) + 1e-6), "unbiased"),
    "variance": (lambda x, y: x * rsqrt(x.var(-1, keepdim=True) + 1e-6), "variance"),
    "unbiased layer norm": (lambda x, y: (x - x.mean(-1, True)) * rsqrt(x.var(-1, keepdim=True) + 1e-6), "unbiased"),
    "eps outside": (lambda x, y: x / (mean_square(x).sqrt() + 1e-6), "outside the root"),
    "clamp": (lambda x, y: x * rsqrt(mean_square(x).clamp(min=1e-6)), "clamp"),
    "other axis": (lambda x, y: x * rsqrt(x.pow(2).mean(0, True) + 1e-6), "dim 0"),
    "no keepdim": (lambda x, y: x * rsqrt(x.pow(2).mean(-1) + 1e-6), "another axis"),
    "other tensor": (lambda x, y: x * rsqrt(mean_square(y) + 1e-6), "another tensor"),
    "detached": (lambda x, y: x * rsqrt(mean_square(x.detach()) + 1e-6), "another tensor"),
    "no root": (lambda x, y: x / (mean_square(x) + 1e-6), "root"),
    "negated": (lambda x, y: -x * rsqrt(mean_square(x) + 1e-6), "scaled"),
    "tensor eps": (lambda x, y: x * rsqrt(mean_square(x) + y[0, 0].abs()), "eps is a tensor"),
    "other slope": (lambda x, y: x * sigmoid(1.7 * x), "slope is 1.7,"),
    "negative slope": (lambda x, y: x * sigmoid(-1.702 * x), "slope is -1.702"),
    "other gate": (lambda x, y: x * sigmoid(1.702 * y), "another tensor"),
    "glu": (glu, "GLU"),
}

UNRELATED = {
    "loss": lambda x, y: (x - y).pow(2).mean(),
    "silu": lambda x, y: F.silu(x) * y + x * sigmoid(x),
    "softmax": lambda x, y: x.exp() / x.exp().sum(-1, True),
    "tanh gelu": lambda x, y: 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3))),
    # Equal to a pattern in real numbers, but not in floats: NaN at zero, below zero, or on overflow.
    "x over x": lambda x, y: x * x / x * sigmoid(1.702 * x),
    "root squared": lambda x, y: x.sqrt() ** 2 * sigmoid(1.702 * x),
    "minus itself": lambda x, y: (x + y - y) * sigmoid(1.702 * x),
    "exp over exp": lambda x, y: x * torch.exp(1.702 * x) / (1 + torch.exp(1.702 * x)),
    "complex": lambda x, y: (z := torch.complex(x, y)) * rsqrt(mean_square(z) + 1e-6),
    "integer": lambda x, y: x.int() * rsqrt(mean_square(x) + 1e-6),
}

DTYPES = [(BF16, BF16), (F32, F32), (F16, F16), (BF16, F32), (F16, F32)]


@pytest.mark.parametrize(("name", "dtypes"), sample(NORMS, DTYPES, every=4))
def test_norm_spelling(name, dtypes):
    with fusing("rms_norm", backward=True) as report:
        check(NORMS[name], rand(2, 5, N, dtype=dtypes[0]), rand(N, dtype=dtypes[1]), grad=True)
    assert len(report.sites) == 1 and not report.near_misses


@pytest.mark.parametrize("name", NORMS)
def test_norm_rounds_where_the_graph_rounds(name):
    """Any other order of roundings changes about a quarter of the values."""
    x, w = rand(4, 8, N, dtype=BF16), rand(N, dtype=BF16)
    with fusing("rms_norm"):
        got = build(NORMS[name])(x, w)
    assert (got.to(BF16) != NORMS[name](x, w).to(BF16)).float().mean() < 0.01


@pytest.mark.parametrize("name", NORMS)
def test_the_add_is_found_before_every_spelling(name):
    def fn(x, residual, w):
        total = residual + x
        return NORMS[name](total, w), total

    report = vendorfuse.explain(fn, "sm90")(rand(2, 5, N, dtype=BF16), rand(2, 5, N, dtype=BF16), rand(N, dtype=BF16))
    assert lowered(report) == ["rms_norm" if name == "two dims" else "add+rms_norm"]


@pytest.mark.parametrize(("name", "dtype"), sample(GELUS, [BF16, F32, F16], every=2))
def test_quick_gelu_spelling(name, dtype):
    with fusing("quick_gelu", backward=True) as report:
        check(GELUS[name], rand(3, 7, N, dtype=dtype), grad=True)
    assert len(report.sites) == 1 and not report.near_misses


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_is_a_near_miss(name):
    fn, reason = LOOKALIKES[name]
    report = vendorfuse.explain(fn, "sm90")(rand(N, N), rand(N, N))
    assert not report.sites
    assert [reason in miss.reason for miss in report.near_misses] == [True], report


@pytest.mark.parametrize("name", UNRELATED)
def test_other_mathematics_is_not_a_site(name):
    assert not vendorfuse.explain(UNRELATED[name], "sm90")(rand(N, N), rand(N, N)).sites


def centred_norm(x, centre):
    return (x - centre) * rsqrt(mean_square(x - centre) + 1e-6)


def written_twice(x, r, w):
    return (x + r) * rsqrt(mean_square((r + x).float()) + 1e-6) * w


MORE = {
    "mean as a sum": ("layer_norm", lambda x, r, w: centred_norm(x, x.sum(-1, True) / x.shape[-1])),
    "mean as a product": ("layer_norm", lambda x, r, w: centred_norm(x, x.sum(-1)[..., None] * (1 / N))),
    "sum written twice": ("add+rms_norm", written_twice),
    "sum written three times": ("add+rms_norm", lambda x, r, w: (x + r) * rsqrt(((x + r) * (x + r)).mean(-1, True))),
    "twice, in a branch": ("rms_norm+add+rms_norm", lambda x, r, w: unit(r + (x - r) * rsqrt(mean_square(x - r)))),
    "twice, reshaped": ("rms_norm", lambda x, r, w: (x * r)[None] * rsqrt(mean_square(x * r) + 1e-6)),
    "call on a view": ("rms_norm", lambda x, r, w: F.rms_norm(x.transpose(0, 1).unsqueeze(-2), (N,))),
}


@pytest.mark.parametrize("name", MORE)
def test_spelling_with_neighbours(name):
    patterns, fn = MORE[name]
    check_fused(fn, patterns, rand(2, 5, N), rand(2, 5, N), rand(N), grad=True)


def once_without_grad(x, r, w):
    with torch.no_grad():
        total = x + r
    return (x + r) * rsqrt(mean_square(total) + 1e-6)


def updated_in_between(x, r, w):
    x = x * 2
    scale = rsqrt(mean_square(x + r) + 1e-6)
    return (x.add_(1) + r) * scale


@pytest.mark.parametrize(
    "fn",
    [
        once_without_grad,
        updated_in_between,
        lambda x, r, w: (x - r) * rsqrt(mean_square(r - x) + 1e-6),
        lambda x, r, w: x.add(r, alpha=2) * rsqrt(mean_square(r.add(x, alpha=2)) + 1e-6),
        lambda x, r, w: (x + 1) * rsqrt(mean_square(x + 2) + 1e-6),
    ],
)
def test_only_the_same_step_counts_as_written_twice(fn):
    with fusing():
        check(fn, rand(5, N), rand(5, N), rand(N), grad=True, compiled=without_inductor(fn))


def test_a_sum_over_a_number_is_a_mean_at_one_width_only():
    def fn(x):
        centred = x - x.sum(-1, True) / N
        return centred * rsqrt(mean_square(centred) + 1e-6)

    compiled = without_inductor(fn, dynamic=True)
    for width, pattern in ((N, "layer_norm"), (N // 2, "rms_norm")):
        with fusing(pattern):
            check(fn, rand(5, width) + 1, compiled=compiled)


@pytest.mark.parametrize(
    ("fn", "sites"),
    [
        (lambda x, w: unit(centred_norm(x, x.mean(-1, True)) + w), ["layer_norm", "rms_norm"]),
        (lambda x, w: unit(w + GELUS["silu"](x)), ["quick_gelu", "add+rms_norm"]),
    ],
)
def test_a_norm_does_not_take_the_last_step_of_the_pattern_before_it(fn, sites):
    with fusing(*sites):
        check(fn, rand(5, N), rand(N), compiled=without_inductor(fn))


@pytest.mark.parametrize(
    ("pattern", "fn"),
    [("rms_norm", lambda x: unit(x.contiguous())), ("quick_gelu", lambda x: x.contiguous() * sigmoid(1.702 * x))],
)
def test_a_reference_has_the_layout_of_its_kernel(pattern, fn):
    check_fused(fn, pattern, rand(N, 5).T)


@pytest.mark.parametrize("inside", [False, True])
def test_a_mask_built_with_vmap_hides_no_norm(inside):
    def fn(x):
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
        if inside:
            return torch.vmap(lambda row: unit(x)[0] * row)(rows)
        return unit(x.masked_fill(torch.vmap(lambda row: columns > 40 + row)(rows), 0))

    with fusing(*["rms_norm"] * (not inside), backward=True):
        check(fn, rand(5, N), grad=True, compiled=without_inductor(fn))
