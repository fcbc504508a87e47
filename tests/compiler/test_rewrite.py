"""A fused op keeps the meaning of the graph around it: views, mutation, aliasing and grad mode."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import BF16, build, check, rand
from tests.support.formulas import add_rms_norm, quick_gelu, rms_norm
from tests.support.observe import fusing, launches, lowered, sample
from vendorfuse.compiler.options import parse
from vendorfuse.compiler.pipeline import fuse


def arguments(dtype=BF16):
    return rand(2, 6, 64, dtype=dtype), rand(2, 6, 64, dtype=dtype), rand(64, dtype=dtype)


def rewritten(fn, *args):
    graphs = []

    def backend(gm, inputs):
        fuse(gm, parse(None))
        graphs.append(gm)
        return gm.forward

    torch.compile(fn, backend=backend, fullgraph=True)(*args)
    return graphs[0]


def through_a_view(x, r, w):
    total = x + r
    return rms_norm(total.view(-1, 64), w), total


def through_a_transpose(x, r, w):
    total = x + r
    return rms_norm(total.transpose(0, 1).contiguous(), w), total


def through_inactive_dropout(x, r, w):
    total = F.dropout(r + F.dropout(x, 0.1, training=False), 0.0)
    return rms_norm(total, w), total


def stream_updated_in_place(x, r, w):
    stream = x * 2
    for _ in range(3):
        stream += r
        r = rms_norm(stream, w).flip(0)
    return r, stream


def old_name_reads_the_update(x, r, w):
    stream = x * 2
    stream.add_(r)
    return rms_norm(stream, w), stream * 3


def earlier_view_sees_the_update(x, r, w):
    stream = x * 2
    first = stream[0]
    stream += r
    return rms_norm(stream, w), first


def sum_overwritten_later(x, r, w):
    total = x + r
    y = rms_norm(total, w)
    total[0] = 0
    return y, total


def result_overwritten_later(x, r, w):
    y, total = add_rms_norm(x, r, w)
    return y.mul_(2), total


def term_overwritten_before_the_norm(x, r, w):
    branch = x * 2
    total = branch + r
    branch.zero_()
    return rms_norm(total, w), branch


def sum_read_before_the_norm(x, r, w):
    total = x + r
    early = total.sin()
    return rms_norm(total, w), early


def weight_computed_late(x, r, w):
    total = x + r
    wide = total.float()
    unit = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    return unit * w.sin(), total


def view_of_the_sum_returned(x, r, w):
    total = x + r
    flat = total.view(-1, 64)
    return rms_norm(flat, w), flat, total


def summed_in_fp32(x, r, w):
    total = x.float() + r.float()
    return rms_norm(total, w).to(x.dtype), total.to(x.dtype)


def after_a_linear(x, r, w):
    return add_rms_norm(F.linear(x, r.view(-1, 64).repeat(6, 1)[:64], w), r, w)


def sum_narrowed_at_once(x, r, w):
    total = (x.float() + r.float()).to(x.dtype)
    return rms_norm(total, w), total


def stream_kept_in_fp32(x, r, w):
    total = x + r.float() * 1.1
    return rms_norm(total.to(x.dtype), w), total


def weighted_in_place(x, r, w):
    total = x + r
    y = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    y *= w
    return y, total


def sum_normalised_in_place(x, r, w):
    total = x + r
    early = total * 2
    return total.mul_(torch.rsqrt(total.float().pow(2).mean(-1, keepdim=True) + 1e-6)), early


def slice_updated_in_place(x, r, w):
    stream = (x * 2)[..., :8]
    stream += r[..., :8]
    return rms_norm(stream, w[:8]), stream


def added_to_itself(x, r, w):
    return add_rms_norm(x, x, w)


def broadcast_first(x, r, w):
    return add_rms_norm(x[0], r, w)


def fp32_residual(x, r, w):
    return add_rms_norm(x, r.float() * 2, w)


def three_linears(x, r, w):
    y, total = add_rms_norm(x, r, w)
    return *(F.linear(y, r[0] * i) for i in (1, 2, 3, 4)), total


WITH_ADD = [
    through_a_view, through_a_transpose, through_inactive_dropout, stream_updated_in_place,
    old_name_reads_the_update, earlier_view_sees_the_update, sum_overwritten_later, result_overwritten_later,
    term_overwritten_before_the_norm, sum_read_before_the_norm, weight_computed_late, view_of_the_sum_returned,
    summed_in_fp32, sum_narrowed_at_once, stream_kept_in_fp32, weighted_in_place, sum_normalised_in_place,
    slice_updated_in_place, after_a_linear, added_to_itself, broadcast_first, fp32_residual, three_linears,
]  # fmt: skip


def float64_without_aliasing(fn):
    """In float64, `.float()` returns its input, which an in-place update would then pull from under autograd."""

    def reference(*args):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return fn(*args)

    return reference


@pytest.mark.parametrize(("fn", "grad"), sample(WITH_ADD, [True, False], every=2))
@pytest.mark.usefixtures("norms_only")
def test_add_is_fused(fn, grad):
    with fusing("add+rms_norm", backward=grad):
        check(fn, *arguments(), grad=grad, reference=float64_without_aliasing(fn))


def sum_overwritten_before_the_norm(x, r, w):
    total = x + r
    total[:, 0] *= 2
    return rms_norm(total, w), total


def weight_computed_from_the_sum(x, r, w):
    total = x + r
    return rms_norm(total, total[0, 0]), total


def added_without_grad(x, r, w):
    with torch.no_grad():
        total = x + r
    return rms_norm(total, w)


def subtracted(x, r, w):
    return rms_norm(x - r, w)


def straight_from_a_linear(x, r, w):
    return rms_norm(F.linear(x, r[0].repeat(11, 1)[:64], w), w)


def transposed_heads(x, r, w):
    return rms_norm(x.view(2, 6, 4, 16).transpose(1, 2), w[:16])


@pytest.mark.parametrize(
    "fn",
    [
        sum_overwritten_before_the_norm,
        weight_computed_from_the_sum,
        added_without_grad,
        subtracted,
        straight_from_a_linear,
        transposed_heads,
    ],
)
def test_only_the_norm_is_fused(fn):
    with fusing("rms_norm", backward=True):
        check(fn, *arguments(), grad=True)


def overwritten_halfway(x, r, w):
    x = x * 2
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    x[0].add_(1)
    return x * scale


def statistics_without_grad(x, r, w):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * scale


def transposed_in_place(x, r, w):
    square = x[0, :, :6].clone()
    scale = torch.rsqrt(square.pow(2).mean(-1, keepdim=True) + 1e-6)
    square.t_()
    return square * scale


def input_overwritten(x, r, w):
    return x.mul_(torch.sigmoid(1.702 * x))


@pytest.mark.parametrize("fn", [overwritten_halfway, statistics_without_grad, transposed_in_place, input_overwritten])
def test_nothing_is_fused(fn):
    with fusing():
        check(fn, *arguments(torch.float32), grad=fn is statistics_without_grad)


def test_a_call_that_reshapes_only_its_own_result_in_place():
    def fn(x, r, w):
        y = rms_norm(x, w)
        return y, F.adaptive_avg_pool1d(y.transpose(1, 2), 1)

    with fusing("rms_norm", backward=True):
        check(fn, *arguments(), grad=True)


def test_two_norms_share_one_add():
    def fn(x, r, w):
        total = x + r
        return rms_norm(total, w), rms_norm(total, w * 2, 1e-2)

    with fusing("add+rms_norm", "rms_norm", backward=True) as report:
        check(fn, *arguments(), grad=True)
    assert lowered(report) == ["add+rms_norm", "rms_norm"]


def test_quick_gelu_in_place_on_a_temporary():
    def fn(x):
        h = x * 2
        h *= torch.sigmoid(1.702 * h)
        return h

    with fusing("quick_gelu", backward=True):
        check(fn, rand(5, 64), grad=True)


@pytest.mark.parametrize(
    "view", [lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[:1].expand(3, -1), lambda x: x[2, 3]]
)
def test_quick_gelu_keeps_eagers_layout(view):
    with fusing("quick_gelu", backward=True):
        check(lambda x: quick_gelu(view(x)), rand(6, 40), grad=True)


@pytest.mark.parametrize(("fn", "results"), [(add_rms_norm, 2), (lambda x, r, w: rms_norm(x + r, w), 1)])
def test_the_sum_is_stored_only_for_another_reader(fn, results):
    calls = [node for node in rewritten(fn, *arguments()).graph.nodes if node.op.startswith("call")]
    assert calls[0].target is torch.ops.vendorfuse.rms_norm.default
    assert len(calls[0].meta["example_value"]) == results == len(calls) - 1


def test_result_of_a_no_grad_region_has_no_gradient():
    def fn(x, r, w):
        with torch.no_grad():
            y = rms_norm(x, w)
        return y, y * r

    with fusing("rms_norm"):
        y, product = build(fn)(*(t.requires_grad_() for t in arguments()))
    assert not y.requires_grad and product.requires_grad


def test_the_sum_has_no_gradient_if_only_the_weight_has():
    x, r, w = arguments()
    with fusing("add+rms_norm"):
        y, total = build(add_rms_norm)(x, r, w.requires_grad_())
    assert y.requires_grad and not total.requires_grad


def test_matches_back_to_back_all_run():
    with launches() as ran:
        check(lambda x, r, w: rms_norm(rms_norm(quick_gelu(x), w), w), *arguments())
    assert ran == {"quick_gelu": 1, "rms_norm_forward": 2}


@pytest.mark.parametrize("fn", [add_rms_norm, summed_in_fp32, sum_narrowed_at_once, stream_kept_in_fp32, fp32_residual])
def test_the_sum_is_rounded_where_the_graph_rounds_it(fn):
    args = arguments()
    with fusing("add+rms_norm"):
        got = build(fn)(*args)
    assert (got[0].to(BF16) != fn(*args)[0].to(BF16)).float().mean() < 0.01
