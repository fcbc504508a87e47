"""Linears of 1 to 64 rows in inference, with the norm before them and the activation or the add after."""

import contextlib
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import vendorfuse
from tests.support.compare import (
    BF16,
    DEVICE,
    F16,
    F32,
    assert_matches,
    build,
    check,
    needs_gpu,
    rand,
    without_recompiling,
)
from tests.support.formulas import gemma_norm, quick_gelu, rms_norm
from tests.support.hazards import poisoned_lanes
from tests.support.observe import check_fused, fusing, launches, lowered, sample, without_inductor
from vendorfuse.lowering.targets.nvidia import Nvidia
from vendorfuse.lowering.targets.plans import GemmPlan, Tile

K = 72
TARGETS = ["sm90", "sm100"]


def weight(n, k=K, dtype=BF16):
    return rand(n, k, dtype=dtype, scale=k**-0.5)


def attention(x, r, g, g2, q, k, v, b):
    total = x + r
    y = rms_norm(total, g)
    return F.linear(y, q, b), F.linear(y, k), F.linear(y, v), total


def gated(x, r, g, g2, q, k, v, b):
    y = rms_norm(x, g)
    return F.silu(F.linear(y, k)) * F.linear(y, v)


def halves(x, r, g, g2, q, k, v, b):
    up, gate = F.linear(rms_norm(x, g), q, b).chunk(2, -1)
    return up * F.gelu(gate)


def gemma(x, r, g, g2, q, k, v, b):
    total = r + gemma_norm(x, g2)
    y = gemma_norm(total, g)
    return F.gelu(F.linear(y, k), approximate="tanh") * F.linear(y, v), total


def layer_norm(x, r, g, g2, q, k, v, b):
    return quick_gelu(F.linear(F.layer_norm(r + 0.5 * x + 0, g.shape, g, g2), q, b))


def head(x, r, g, g2, q, k, v, b):
    return F.linear(rms_norm(r + x * g2, g)[:, -1:, :], q)


def read_by_others(x, r, g, g2, q, k, v, b):
    y = rms_norm(x, g)
    return y @ q.T + b, y.flatten(0, 1) @ k.T, y


def four_linears(x, r, g, g2, q, k, v, b):
    y = rms_norm(x, g)
    return F.linear(y, q), F.silu(F.linear(y, k)), F.linear(y, v), F.linear(y, q[:8])


def projection(x, r, g, g2, q, k, v, b):
    return r[..., :40] + F.linear(x, q, b)


CASES = {
    attention: "add+rms_norm+linear",
    gated: "rms_norm+linear",
    halves: "rms_norm+linear",
    gemma: "rms_norm+add+rms_norm+linear",
    layer_norm: "layer_norm+linear+quick_gelu",
    head: "add+rms_norm+linear",
    read_by_others: "rms_norm+linear",
    four_linears: "rms_norm+linear",
    projection: "linear+add",
}


def arguments(rows, dtype, depth=K):
    x, r = (rand(rows, 1, depth, dtype=dtype) for _ in range(2))
    gains = (1 + rand(depth, dtype=dtype, scale=0.2) for _ in range(2))
    return x, r, *gains, *(weight(n, depth, dtype) for n in (40, 36, 36)), rand(40, dtype=dtype)


@pytest.fixture
def target(request, monkeypatch):
    """sm100 has sm90's tiles. As it has never run them, it does not trust a masked load's `other`."""
    monkeypatch.setenv("VENDORFUSE_TARGET", request.param)
    with contextlib.nullcontext() if request.param == "sm90" else poisoned_lanes():
        yield request.param


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("fn", "rows", "dtype", "target"),
    sample(CASES, [1, 5, 16], [BF16, F32, F16], TARGETS, every=11),
    indirect=["target"],
)
def test_one_launch(fn, rows, dtype, target):
    with launches() as ran:
        check_fused(fn, CASES[fn], *arguments(rows, dtype))
    assert ran == {"linear_decode": 1}


@pytest.mark.parametrize(
    ("depth", "rows", "dtype", "target"), sample([1152, 3584, 14336], [1, 8], [BF16, F16, F32], TARGETS, every=7),
    indirect=["target"],
)  # fmt: skip
def test_any_width(depth, rows, dtype, target):
    """For several such rows, or a long one, the two norms have a launch of their own."""
    with launches() as ran:
        check_fused(gemma, CASES[gemma], *arguments(rows, dtype, depth))
    assert ran == Counter(linear_decode=1, rms_norm_forward=rows > 1 or depth > 2048)


@pytest.mark.parametrize(("fn", "rows"), sample([attention, layer_norm, read_by_others, head], [3, 16], every=2))
def test_the_norm_apart(fn, rows):
    with launches() as ran:
        check_fused(fn, CASES[fn], *arguments(rows, BF16, 1152))
    assert ran == {"rms_norm_forward": 1, "linear_decode": 1}


@needs_gpu
@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (1, F32), (4, F16), (16, BF16)])
@pytest.mark.parametrize(("width", "depth"), [(1000, 1024), (1160, 6912), (4100, 4096), (6912, 1152), (20000, 2048)])
@pytest.mark.parametrize("is_gated", [False, True])
def test_every_tile(is_gated, width, depth, rows, dtype):
    def fn(x, g, w, up):
        y = rms_norm(x, g)
        return F.silu(F.linear(y, w)) * F.linear(y, up) if is_gated else F.linear(y, w)

    x, _, g, *_ = arguments(rows, dtype, depth)
    check_fused(fn, "rms_norm+linear", x, g, weight(width, depth, dtype), weight(width, depth, dtype))


def test_a_layer_norm_far_from_zero():
    x, *rest = arguments(2, F32)
    check_fused(layer_norm, CASES[layer_norm], x + 2000, *rest)


def test_autocast_makes_no_copy_of_the_weights():
    def fn(*args):
        with torch.autocast(DEVICE, BF16):
            return attention(*args)

    with fusing(CASES[attention]) as report:
        check(fn, *arguments(1, F32), compiled=without_inductor(fn), reference=attention)
    assert report.sites[0].launches[0].arguments["W0"].dtype == F32


@pytest.mark.parametrize("rows", [65, 2])
def test_more_rows_and_training_keep_the_norm_apart(rows):
    args = [t.requires_grad_(rows == 2) for t in arguments(rows, BF16)]
    assert lowered(vendorfuse.explain(gated, "sm90")(*args)) == ["rms_norm", "linear"]


@pytest.mark.parametrize(
    ("fn", "for_more_rows"),
    [
        pytest.param(gemma, {"rms_norm_forward": 1, "linear_epilogue": 1}, marks=pytest.mark.smoke),
        pytest.param(attention, {"rms_norm_forward": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_dynamic_row_count_chooses_at_run_time(fn, for_more_rows):
    compiled = build(fn, dynamic=True)
    with fusing(CASES[fn]):
        check(fn, *arguments(3, BF16), compiled=compiled)
    for rows, kernels in ((16, {"linear_decode": 1}), *[(17, for_more_rows)] * 2):  # the second call replays
        with launches() as ran:
            check(fn, *arguments(rows, BF16), compiled=without_recompiling(compiled))
        assert ran == kernels


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("fn", [halves, layer_norm, read_by_others, projection])
def test_more_rows_go_to_the_blas(fn, autocast):
    def cast(*args):
        with torch.autocast(DEVICE, BF16, autocast):
            return fn(*args)

    def given(rows):
        x, r, *weights = arguments(rows, F32 if autocast else BF16)
        r = r.bfloat16() if fn is projection else r
        for tensor in (x, r):
            torch._dynamo.mark_dynamic(tensor, 0)
        return x, r, *(nn.Parameter(w) for w in weights)

    compiled = torch.no_grad()(without_inductor(cast))
    with launches() as ran:
        compiled(*given(3))
    assert ran == {"linear_decode": 1}
    args = given(40)
    with launches() as ran, torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        results = [tree_leaves(call(*args)) for call in (compiled, cast)]
        for got, *references in zip(*results, tree_leaves(fn(*(t.double() for t in args))), strict=True):
            assert_matches("result", got, *references)
    assert ran and not ran["linear_decode"]


@pytest.mark.parametrize("change", [lambda q: q.mul_(0.25), lambda q: q[..., :4].zero_()])
def test_a_result_may_be_changed_before_the_next_linear_has_its_weight(change):
    def fn(x, r, g, g2, q, *_):
        y = rms_norm(x, g)
        first = F.linear(y, q[:16])
        change(first)
        return first, F.linear(y, q[16:])

    check_fused(fn, "rms_norm+linear", *arguments(2, BF16))


class Blocks(nn.Module):
    def __init__(self, depth=K, between=lambda blocks: None):
        super().__init__()
        self.gain, self.up, self.down = map(nn.Parameter, (rand(depth), weight(40, depth, F32), weight(depth, 40, F32)))
        self.between = between
        self.requires_grad_(False)

    def forward(self, x):
        hidden = F.silu(F.linear(rms_norm(x, self.gain), self.up))
        self.between(self)
        return x + F.linear(hidden, self.down)


def prefetches(model, x, **settings):
    report = vendorfuse.explain(model, "sm90", **settings)(x)
    assert all(site.launches[0].constants["PDL"] for site in report.sites)
    return [site.launches[0].constants["PREFETCH"] for site in report.sites]


def test_weights_are_prefetched_only_where_nothing_can_be_writing_them():
    x = rand(2, K)
    assert prefetches(Blocks(), x) == [False, True]
    assert prefetches(Blocks(between=lambda blocks: blocks.down.mul_(1)), x) == [False, False]
    assert prefetches(Blocks(between=lambda blocks: blocks.down[0].mul_(1)), x) == [False, False]
    assert prefetches(Blocks(), x, dynamic=True) == [False, False]

    def twice(x):
        return x + F.linear(F.silu(F.linear(rms_norm(computed(x), computed.gain * 2), computed.up)), computed.down)

    computed = Blocks()
    assert prefetches(twice, x) == [False, True, False, True]
    assert prefetches(lambda x: x + F.linear(F.silu(F.linear(x, computed.up)), computed.down * 2), x) == [False, False]


def test_a_checkpointed_region_prefetches_nothing():
    """It cannot see that the graph around it has just written a weight."""
    blocks = Blocks()

    def fn(x):
        blocks.down.neg_()
        return checkpoint(blocks, x, use_reentrant=False)

    assert prefetches(fn, rand(2, K)) == [False, False]


@pytest.mark.parametrize(("inside", "depth"), [(False, K), (True, K), pytest.param(True, 2**16, marks=needs_gpu),
                                               pytest.param(False, 2**16, marks=needs_gpu)])  # fmt: skip
@pytest.mark.slow
def test_the_kernel_just_before_ours_may_write_the_weight(inside, depth):
    """Each call sees the update. On a GPU, the large weight is still being written when ours is launched."""
    model, x = Blocks(depth, lambda blocks: blocks.down.neg_() if inside else None), rand(1, depth)
    compiled = build(model)
    with fusing("rms_norm+linear", "linear+add"):
        results = []
        for _ in range(200 if DEVICE == "cuda" else 4):
            if not inside:
                model.down.neg_()
                model.up.neg_()
            results.append(compiled(x))
    assert not torch.equal(*results[:2]) and all(map(torch.equal, results[2:], results))
    model.between = lambda blocks: None
    assert_matches("last", results[-1], model(x), model.double()(x.double()))


def conv1d_block(x, r, g, g2, q, k, v, b):
    """As GPT-2 has it, with weights of [in, out]."""
    y = F.layer_norm(x, g.shape, g, g2)
    return F.gelu(torch.addmm(b, y.view(-1, y.shape[-1]), q), approximate="tanh")


def by_column(args):
    return [arg.t().contiguous().t() if arg.dim() == 2 else arg for arg in args]


@pytest.mark.parametrize("rows", [1, 5])
def test_weights_of_in_by_out(rows):
    args = [arg.t().contiguous() if arg.dim() == 2 else arg for arg in arguments(rows, BF16)]
    with launches() as ran:
        check_fused(conv1d_block, "layer_norm+linear", *args)
    assert ran["linear_decode"] == 1


@pytest.mark.parametrize(("fn", "rows"), sample([attention, gated, halves, projection], [1, 8, 40], every=3))
def test_weights_that_lie_by_column_are_not_copied(fn, rows):
    args = by_column(arguments(rows, BF16))
    with fusing(CASES[fn]) as report:
        check(fn, *args, compiled=without_inductor(fn))
    if fn is not projection or rows <= 16:  # forced, the GEMM keeps a larger layer that has no norm
        assert [launch.constants["BY_COLUMN"] for launch in report.sites[0].launches if "W0" in launch.arguments] == [
            True
        ]


def test_weights_that_lie_differently_have_a_launch_each():
    x, r, g, g2, q, k, v, b = arguments(1, BF16)
    with fusing(CASES[attention]):
        check(attention, x, r, g, g2, q, *by_column([k]), v, b, compiled=without_inductor(attention))


@pytest.mark.parametrize(("fn", "rows"), sample([attention, gemma, halves, layer_norm], [17, 33, 64], every=3))
def test_up_to_64_rows(fn, rows):
    with launches() as ran:
        check_fused(fn, CASES[fn], *arguments(rows, BF16))
    assert ran == {"rms_norm_forward": 1, "linear_decode": 1}


@pytest.mark.parametrize(
    ("fn", "rows", "lay", "dtype"),
    sample([projection, layer_norm], [1, 5, 16], [list, by_column], [BF16, F16, F32], every=8),
)
def test_programs_that_share_the_depth(fn, rows, lay, dtype, monkeypatch):
    plan = GemmPlan(Tile(1 if rows == 1 else 16, 16, 4), 32, parts=3, norm_apart=True)
    monkeypatch.setattr(Nvidia, "decode_candidates", lambda *_: [plan])
    with launches() as ran:
        check_fused(fn, CASES[fn], *lay(arguments(rows, dtype, depth=120)))
    assert ran["linear_decode"] == ran["linear_join"] == 1


def test_a_target_that_knows_only_16_rows_still_computes_them_all(monkeypatch):
    monkeypatch.setattr(Nvidia, "few_rows", lambda *_: GemmPlan(Tile(16, 16, 4), 64))
    check_fused(gated, CASES[gated], *arguments(20, BF16))


def test_an_lm_head_needs_no_norm_before_it():
    def head_of(words):
        args = (torch.empty(rows, 768, dtype=BF16, device="meta") for rows in (1, words))
        return lowered(vendorfuse.explain(lambda x, w: F.linear(x * 0.036, w), "sm90")(*args))

    assert (head_of(32128), head_of(768)) == (["linear"], [])
