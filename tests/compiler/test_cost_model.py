"""A match is lowered unless it is expected to lose to Inductor."""

import pytest
import torch
import torch.nn.functional as F

import vendorfuse
from tests.support.compare import BF16, DEVICE, build, rand
from tests.support.formulas import add_rms_norm, quick_gelu, rms_norm
from tests.support.observe import fusing, lowered

pytestmark = pytest.mark.usefixtures("unforced")


def explain(fn, **options):
    args = rand(8, 64, dtype=BF16), rand(64, 64, dtype=BF16), rand(64, dtype=BF16)
    return vendorfuse.explain(fn, "sm90", {f"vendorfuse.{key}": value for key, value in options.items()})(*args)


def two_layers(x, m, w):
    stream = x.sin()
    for _ in range(2):
        stream = stream + F.linear(x, m)
        x = rms_norm(stream, w)
    return x


def after_a_lookup(x, m, w):
    stream = F.embedding(x[:, 0].long().abs(), m)
    return stream + F.linear(rms_norm(stream, w), m)


def feeds_a_linear_and_the_residual(x, m, w):
    y = rms_norm(x, w)
    return y + F.linear(y, m)


def under_autocast(x, m, w):
    with torch.autocast(DEVICE, BF16):
        return F.linear(rms_norm(x.float(), w.float()), m)


def mean_returned(x, m, w):
    mean = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(mean + 1e-6), mean


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, m, w: F.linear(quick_gelu(F.linear(x, m, w)), m),
        lambda x, m, w: F.linear(rms_norm(F.dropout(F.linear(x, m), training=False), w.exp()), m),
        lambda x, m, w: add_rms_norm(x, x, w),
        after_a_lookup,
        feeds_a_linear_and_the_residual,
        under_autocast,
    ],
)
@pytest.mark.usefixtures("norms_only")
def test_lowered(fn):
    assert [site.reason for site in explain(fn).sites] == [None]


@pytest.mark.usefixtures("norms_only")
def test_one_declined_site_does_not_drag_down_the_layers_after_it():
    assert [bool(site.kernel) for site in explain(two_layers).sites] == [False, True]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, m, w: quick_gelu(x.sin()), "`sin` before it"),
        (lambda x, m, w: quick_gelu(x) * x.cos(), "`mul` after it"),
        (lambda x, m, w: rms_norm(x, w).t().sum(0), "`sum` after it"),
        (lambda x, m, w: add_rms_norm(x.sin(), x, w), "`sin` before it"),
        (lambda x, m, w: rms_norm(m.t(), w), "not innermost"),
        (lambda x, m, w: rms_norm(x.add_(1.0).add_(m[:8]), w), "in-place"),
        (lambda x, m, w: F.rms_norm(torch.ones(2, 65536, device=DEVICE).cumsum(1), (65536,)), "few long rows"),
        (mean_returned, "another reader"),
    ],
)
def test_declined_with_a_reason_unless_forced(fn, reason):
    (site,) = explain(fn).sites
    assert site.kernel is None and reason in site.reason
    assert lowered(explain(fn, force=True))


def test_a_disabled_add_does_not_count_against_the_norm():
    assert lowered(explain(lambda x, m, w: add_rms_norm(x, x, w), disable="add")) == ["rms_norm"]


def test_only_the_interpreter_ignores_profit():
    with fusing(*["quick_gelu"] * (DEVICE == "cpu")):
        build(lambda x: quick_gelu(x.sin()))(rand(8, 64))
