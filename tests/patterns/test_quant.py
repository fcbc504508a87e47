"""RMSNorm with quantisation: as graphs spell it, and in the functional API."""

import pytest
import torch
import torch.nn.functional as F

import vendorfuse
from tests.support.compare import BF16, DEVICE, F16, F32, FP8, INF, NAN, check, needs_gpu, rand, without_recompiling
from tests.support.formulas import add_rms_norm, rms_norm, unit
from tests.support.observe import check_fused, fusing, launches, lowered, sample, without_inductor
from vendorfuse import ops
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off

INT8, FNUZ, E5M2 = torch.int8, torch.float8_e4m3fnuz, torch.float8_e5m2


def peak(y):
    return y.abs().amax(-1, keepdim=True)


def per_row_int8(y, s):
    scale = peak(y).clamp(min=1e-8) / 127
    return (y / scale).round().clamp(-128, 127).to(INT8), scale


def per_row_fp8(y, s):
    scale = (y.float().abs().max(dim=-1).values / 448).clamp(min=1e-12)
    return (y.float() / scale[..., None]).clamp(-448, 448).to(FP8), scale


def truncated(y, s):
    """As Composable Kernel does it, with no guard for a row of zeros."""
    smoothed = y.float() * s
    scale = peak(smoothed) / 127
    return (smoothed / scale).to(INT8), scale.squeeze(-1), y


def multiplied(y, s):
    """As torchao does it."""
    factor = 448 / torch.linalg.vector_norm(y, INF, -1, True).float().clamp(min=1e-12)
    return (y * factor).clamp(-448, 448).to(FP8), factor.reciprocal()


def per_group(y, s):
    groups = y.view(-1, 128).float()
    scale = peak(groups).clamp(min=1e-4) / 448
    return (groups / scale).to(FP8).view(y.shape), scale.view(*y.shape[:-1], -1)


def flattened(y, s):
    rows = (y / s).reshape(-1, y.shape[-1]).float()
    largest = peak(rows) + 1e-6
    return torch.round(rows * 127 / largest).to(INT8), largest


def kept_after_a_cast(y, s):
    wide = y.float()
    scale = peak(wide.detach()).clamp(min=1e-8) / 127
    return (wide / scale.expand_as(wide)).round().to(INT8), scale, wide.to(y.dtype)


RECIPES = {
    "int8": per_row_int8,
    "fp8": per_row_fp8,
    "truncated": truncated,
    "multiplied": multiplied,
    "groups": per_group,
    "flattened": flattened,
    "kept": kept_after_a_cast,
    "static": lambda y, s: ((y.float() * (1 / s[:1])).clamp(-448, 448).to(FP8),),
    "overflowing": lambda y, s: ((y.float() / 0.004).to(FP8),),
    "cast": lambda y, s: (y.to(FP8), y),
}


def arguments(*shape, dtype=BF16):
    width = shape[-1]
    return rand(*shape, dtype=dtype), rand(*shape, dtype=dtype), rand(width, dtype=dtype), rand(width).abs() + 0.1


def after_add(name):
    def fn(x, r, w, s):
        y, total = add_rms_norm(x, r, w)
        return *RECIPES[name](y, s), total

    return fn


def bits(codes):
    return torch.where(codes.float().isnan(), 0, codes.view(INT8))


@pytest.mark.parametrize(
    ("name", "dtype"), sample([n for n in RECIPES if n != "overflowing"], [BF16, F32, F16], every=3)
)
def test_found_and_right(name, dtype):
    check_fused(after_add(name), "add+rms_norm+quant", *arguments(2, 9, 384, dtype=dtype))


@pytest.mark.parametrize("name", RECIPES)
def test_a_graph_keeps_its_own_rounding_and_nans(name):
    x, r, w, s = arguments(3, 8, 384)
    x[0, 0], r[0, 0], x[0, 1, 5] = 0, 0, NAN
    with fusing("add+rms_norm+quant"):
        got = without_inductor(after_add(name))(x, r, w, s)
    eager = after_add(name)(x, r, w, s)
    assert all(torch.equal(a.float().isnan(), b.float().isnan()) for a, b in zip(got, eager, strict=True))
    assert (bits(got[0]) != bits(eager[0])).float().mean() < 0.001


@pytest.mark.parametrize(
    ("name", "shape"), sample(["truncated", "groups"], [(1, 128), (70, 1152), (2, 20096)], every=1)
)
def test_size_classes(name, shape):
    check_fused(after_add(name), "add+rms_norm+quant", *arguments(*shape, dtype=F32))


@pytest.mark.parametrize("name", ["fp8", "groups"])
def test_through_inductor(name):
    check_fused(after_add(name), "add+rms_norm+quant", *arguments(2, 9, 384), inductor=True)


@pytest.mark.parametrize("name", ["fp8", "groups", "flattened"])
def test_other_row_counts_do_not_recompile(name):
    compiled = without_inductor(after_add(name), dynamic=True)
    with fusing("add+rms_norm+quant"):
        check(after_add(name), *arguments(2, 9, 256), compiled=compiled)
        check(after_add(name), *arguments(5, 3, 256), compiled=without_recompiling(compiled))


@pytest.mark.parametrize(
    ("norm", "patterns"),
    [
        (lambda x, r, w: F.layer_norm(x, w.shape, w, w), "layer_norm+quant"),
        (lambda x, r, w: rms_norm(x, w) * F.silu(r), "rms_norm+gate+quant"),
        (lambda x, r, w: rms_norm(rms_norm(x, w) + r, w), "rms_norm+add+rms_norm+quant"),
    ],
)
def test_after_the_other_norms(norm, patterns):
    check_fused(lambda x, r, w, s: per_row_int8(norm(x, r, w), s), patterns, *arguments(9, 384, dtype=F32))


def test_gradients_come_from_the_reference():
    with fusing("add+rms_norm+quant"):
        check(after_add("truncated"), *arguments(9, 384, dtype=F32), grad=True)


@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_tied_peaks_keep_their_own_gradient(name):
    x, w = rand(4, 32), torch.ones(32, device=DEVICE, requires_grad=True)
    x[:, :2] = 9

    def fn(x, w):
        return RECIPES[name](rms_norm(x, w), None)

    with fusing("rms_norm+quant"):
        got, eager = (torch.autograd.grad(call(x, w)[1].sum(), w) for call in (without_inductor(fn), fn))
    torch.testing.assert_close(got, eager)


@pytest.mark.parametrize(
    "recipe",
    [lambda y: (y * 127 / peak(y)).to(INT8), lambda y: (y * (448 / peak(y).double()).float()).clamp(-448, 448).to(FP8)],
)
def test_a_recipe_that_the_kernel_cannot_follow_leaves_the_norm_fused(recipe):
    report = vendorfuse.explain(lambda x, r, w, s: recipe(rms_norm(x + r, w)), "sm90")(*arguments(4, 32, dtype=F32))
    assert lowered(report)[0] == "add+rms_norm"


@pytest.mark.parametrize(
    "recipe",
    [
        lambda y, r: (y / (y.abs().amax(0, keepdim=True) / 127)).to(INT8),
        lambda y, r: (y / (y.abs().amax(-1) / 127)).to(INT8),
        lambda y, r: (y / (y.abs().amax() / 127)).to(INT8),
        lambda y, r: (y / (y.amax(-1, keepdim=True) / 20)).to(INT8),
        lambda y, r: (y / (peak(r) / 20)).to(INT8),
        lambda y, r: (y.sin() / (peak(y) / 127)).to(INT8),
        lambda y, r: torch.div(y, peak(y) / 127, rounding_mode="floor").to(INT8),
    ],
)
def test_lookalikes(recipe):
    report = vendorfuse.explain(lambda x, r, w, s: recipe(rms_norm(x, w), r), "sm90")(*arguments(64, 64, dtype=F32))
    assert "rms_norm" in lowered(report) and not any("quant" in site.patterns for site in report.sites)


@pytest.mark.parametrize("name", RECIPES)
def test_it_pays(name, unforced):
    assert lowered(vendorfuse.explain(after_add(name), "sm90")(*arguments(9, 384))) == ["add+rms_norm+quant"]


# The functional API


def largest(dtype):
    return 127 if dtype == INT8 else torch.finfo(dtype).max


def nearest(values, dtype):
    return (values.round().clamp(-128, 127) if dtype == INT8 else values.clamp(-largest(dtype), largest(dtype))).to(
        dtype
    )


@pytest.mark.parametrize(("dtype", "group", "full"), sample([FP8, INT8, FNUZ, E5M2], [None, 128, 96], [1, 0], every=1))
def test_functional_api(dtype, group, full):
    x, r, w, s = arguments(2, 5, 384)
    x[0, 0] = r[0, 0] = 0
    options = {"residual": r, "smooth": s, "keep_unquantized": True} if full else {}
    with launches() as ran:
        got = ops.rms_norm_quant(x, w.requires_grad_(), dtype=dtype, group_size=group, **options)
    assert ran["rms_norm_forward"] == (group != 96) and not got.scale.requires_grad

    total = x + r if full else x
    y = unit(total) * w.detach()
    groups = (y * s if full else y).unflatten(-1, (-1, group or 384))
    scale = (peak(groups) / largest(dtype)).clamp(min=1e-30)
    torch.testing.assert_close(got.scale, scale.squeeze(-1), rtol=1e-6, atol=0)
    assert (
        got.values.dtype == dtype
        and (got.values.float() != nearest(groups / scale, dtype).flatten(-2).float()).sum() <= 2
    )
    assert not got.values[0, 0].float().any()
    torch.testing.assert_close((got.residual, got.unquantized), (total, y.to(BF16)) if full else (None, None))


@pytest.mark.parametrize(("dtype", "target"), sample([FP8, FNUZ, E5M2, INT8], ["sm90", "sm80"], every=1))
def test_every_value_rounds_to_nearest_and_saturates(dtype, target, monkeypatch):
    """Every bf16 number, as the weight of a row whose norm is exactly one."""
    monkeypatch.setenv("VENDORFUSE_TARGET", target)
    w = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(BF16)
    w = w[~w.isnan()] if dtype == INT8 else w
    with launches() as ran:
        got = ops.rms_norm_quant(torch.ones_like(w), w, eps=0.0, dtype=dtype, scale=1.0)
    assert ran and got.scale == 1
    torch.testing.assert_close(got.values.float(), nearest(w.float(), dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("options", [{"group_size": 128}, {"scale": 0.01, "keep_unquantized": True}])
def test_functional_api_compiles_and_has_a_reference(options):
    def fn(x, r, w, s):
        return [t for t in ops.rms_norm_quant(x, w, residual=r, dtype=FP8, smooth=s, **options) if t is not None]

    compiled = torch.compile(fn, backend="vendorfuse", fullgraph=True, dynamic=True)
    for call, rows in ((compiled, 6), (without_recompiling(compiled), 9)):
        args = arguments(rows, 256)
        with launches() as ran:
            got = call(*args)
        with kernels_switched_off():
            expected = fn(*args)
        assert ran["rms_norm_forward"] == 1 and [t.stride() for t in got] == [t.stride() for t in expected]
        assert (bits(got[0]) != bits(expected[0])).sum() <= 2
        torch.testing.assert_close(got[1:], expected[1:])


def test_group_scales_lie_as_scaled_mm_wants_them():
    x, _, w, _ = arguments(8, 512)
    assert ops.rms_norm_quant(x, w, dtype=FP8, group_size=128).scale.stride() == (1, 8)


@needs_gpu
@pytest.mark.parametrize(("options", "scales"), [({}, (1, 128)), ({"scale": 0.05}, ()), ({"group_size": 128}, (4, 1))])
def test_the_scales_feed_scaled_mm(options, scales):
    x, _, w, _ = arguments(256, 512)
    matrix = rand(128, 512).to(FP8).t()
    got = ops.rms_norm_quant(x, w, dtype=FP8, **options)
    product = torch._scaled_mm(got.values, matrix, got.scale, x.new_ones(scales, dtype=F32), out_dtype=BF16)
    exact = rms_norm(x, w).float() @ matrix.float()
    assert (product - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": F16}, TypeError, "dtype is torch.float16"),
        ({"group_size": 3}, ValueError, "group_size is 3, which does not divide 8"),
        ({"group_size": 0}, ValueError, "group_size is 0"),
        ({"group_size": 4.0}, TypeError, "group_size must be an int"),
        ({"group_size": 4, "scale": 1.0}, ValueError, "not both"),
        ({"scale": torch.ones(4, device=DEVICE)}, ValueError, r"scale has shape \(4,\)"),
        ({"smooth": torch.ones(4, device=DEVICE)}, ValueError, r"smooth has shape \(4,\)"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ops.rms_norm_quant(rand(4, 8), rand(8), **{"dtype": FP8} | options)
