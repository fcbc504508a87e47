"""The kernels that compete with the vendor's BLAS are chosen when forced, by timing on the card, or by a rule."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import vendorfuse
from tests.patterns import test_gemv, test_linear
from tests.support.compare import BF16, F32, check, needs_gpu, rand, without_recompiling
from tests.support.formulas import quick_gelu, rms_norm
from tests.support.observe import deterministic_algorithms, launches, lowered, rest_in_eager, without_inductor
from vendorfuse.compiler.select import estimate
from vendorfuse.lowering import targets
from vendorfuse.lowering.config import OpConfig
from vendorfuse.lowering.op import op_of
from vendorfuse.lowering.ops.linear import hopper
from vendorfuse.lowering.ops.linear.accumulate import LINEAR_ACCUMULATE
from vendorfuse.lowering.ops.linear.blas import ACCUMULATE
from vendorfuse.lowering.runtime import availability, dispatch
from vendorfuse.lowering.tag import compile_tag
from vendorfuse.lowering.tuning import autotune, cache, card
from vendorfuse.torch_compat.sizes import hint
from vendorfuse.torch_compat.tensors import without_data

pytestmark = pytest.mark.usefixtures("unforced")


def activated(*args):
    return quick_gelu(F.linear(*args))


def swiglu(x, w, u):
    return F.silu(F.linear(x, w)) * F.linear(x, u)


def block(x, w, gain):
    total = x.cumsum(0) + F.linear(x, w)
    return rms_norm(total, gain), total


def test_at_small_sizes_the_other_patterns_keep_their_place():
    assert lowered(vendorfuse.explain(activated, "sm90")(*test_linear.operands())) == ["quick_gelu"]
    args = rand(70, 64), rand(64, 64), rand(64)
    assert [site.patterns for site in vendorfuse.explain(block, "sm90")(*args).sites] == [("add", "rms_norm")]


@pytest.mark.parametrize(
    ("target", "depth", "dtype", "reason"),
    [
        ("sm90", 64, BF16, "at this size, we expect 0."),
        ("sm90", 60, BF16, "TMA cannot address it"),
        ("sm90", 64, F32, "does not take float32"),
        ("metax", 60, F32, "has not been timed on metax"),
        ("kunlunxin", 64, BF16, "masked-off address may fault"),
    ],
)
def test_the_report_says_why_not(target, depth, dtype, reason):
    (site,) = vendorfuse.explain(swiglu, target)(*(rand(72, depth, dtype=dtype) for _ in range(3))).sites
    assert site.patterns == ("linear",) and site.kernel is None and reason in site.reason


COMPUTED_WEIGHTS = {
    "_to_copy": lambda w: w.to(torch.int8).cumsum(0, dtype=torch.int8).to(BF16),
    "index": lambda w: w[torch.arange(len(w)).flip(0)],
    "mul": lambda w: (w * 2)[:512],
}


@pytest.mark.parametrize("op", COMPUTED_WEIGHTS)
@pytest.mark.parametrize("option", ["coordinate_descent_tuning", "max_autotune", None])
def test_a_weight_that_inductor_would_never_store(op, option):
    """By default Inductor calls the BLAS, and so writes the weight out as we do."""
    with without_data():
        args = [torch.empty(size, dtype=BF16) for size in ((1, 4096), (4096,), (1024, 4096))]
    options = {option: True} if option else {}
    report = vendorfuse.explain(lambda x, gain, w: normed(x, gain, COMPUTED_WEIGHTS[op](w)), "sm90", options)(*args)
    assert ("linear_decode" in [site.kernel for site in report.sites]) == (option is None)
    assert lowered(vendorfuse.explain(normed, "sm90", options)(*args)) == ["rms_norm+linear"]


def mlp(x, w, b, down):
    return F.linear(activated(x, w, b), down)


def gated_mlp(x, w, up, down):
    return F.linear(swiglu(x, w, up), down)


def biased_block(x, w, bias, gain):
    total = x[:, : len(w)].cumsum(0) + F.linear(x, w, bias)
    return rms_norm(total, gain), total


def doubled_block(x, w, gain):
    return rms_norm(2 * x + F.linear(x, w), gain)


def normed(x, gain, w):
    return F.linear(rms_norm(x, gain), w)


ADD_NORM, APART = [("add+rms_norm", "rms_norm_forward")], [("rms_norm", "rms_norm_forward")]


@pytest.mark.parametrize(
    ("fn", "shapes", "trains", "expected"),
    [
        (activated, "16448x1024 4096x1024 4096", False, [("linear+quick_gelu", "linear")]),
        (activated, "512x1024 4096x1024 4096", False, [("quick_gelu", "quick_gelu")]),
        (activated, "1536x768 3072x768 3072", False, [("quick_gelu", "quick_gelu")]),  # its third wave is short
        (mlp, "12800x768 3072x768 3072 768x3072", True, [("linear+quick_gelu+linear", "linear")]),
        (swiglu, "8192x2048 8192x2048 8192x2048", False, [("linear", "linear")]),
        (swiglu, "8192x4096 14336x4096 14336x4096", False, [("linear", "linear")]),
        (swiglu, "72x4096 14336x4096 14336x4096", False, []),
        (gated_mlp, "4096x2048 8192x2048 8192x2048 2048x8192", True, [("linear+linear", "linear")]),
        (gated_mlp, "2048x1024 3072x1024 3072x1024 1024x3072", True, [("linear", "linear")]),
        (block, "8192x2048 2048x2048 2048", False, [("linear+add", "blas_accumulate"), *APART]),
        (block, "8192x768 768x768 768", False, [("linear+add", "blas_accumulate"), *APART]),
        (block, "2048x2048 2048x2048 2048", False, ADD_NORM),
        (block, "8192x2048 2048x2048 2048", True, ADD_NORM),
        (doubled_block, "8192x1024 1024x1024 1024", False, ADD_NORM),
        (biased_block, "16448x1024 1024x1024 1024 1024", False, [("linear+add", "linear"), *APART]),
        (biased_block, "16448x4096 1024x4096 1024 1024", False, ADD_NORM),
        (normed, "1x4096 4096 1024x4096", False, [("rms_norm+linear", "linear_decode")]),
        (normed, "8x4096 4096 4096x4096", False, [("rms_norm+linear", "linear_decode")]),
        (normed, "8x8192 8192 64x8192", False, APART),
        (normed, "1x1000 1000 1024x1000", False, APART),
    ],
)
def test_the_rule_of_sm90(fn, shapes, trains, expected):
    sizes = ([int(size) for size in shape.split("x")] for shape in shapes.split())
    with without_data():
        args = [torch.empty(size, dtype=BF16, requires_grad=trains) for size in sizes]
    with deterministic_algorithms():  # or the card would get the last word
        sites = vendorfuse.explain(fn, "sm90")(*args).sites
    assert [("+".join(site.patterns), site.kernel) for site in sites if site.kernel] == expected


def test_a_gemm_that_would_be_computed_again_is_left_to_the_blas():
    def checkpointed(**settings):
        return lambda *args: checkpoint(swiglu, *args, use_reentrant=False, **settings)

    def reasons(fn):
        return [site.reason for site in vendorfuse.explain(fn, "sm90")(*args).sites]

    with without_data():
        args = [torch.empty(8192, 1024, dtype=BF16, requires_grad=True) for _ in range(3)]
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    assert reasons(checkpointed()) == [None]
    assert "selective checkpointing" in reasons(checkpointed(context_fn=contexts))[0]
    with torch._functorch.config.patch(activation_memory_budget=0.7):
        assert "selective checkpointing" in reasons(swiglu)[0]


def test_rows_that_depend_on_data_are_left_to_the_blas():
    def expert(x, w, up):
        return swiglu(x[x[:, 0] > 0], w, up)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (site,) = vendorfuse.explain(expert, "sm90")(*(rand(n, 1024, dtype=BF16) for n in (8, 3072, 3072))).sites
    assert site.reason == "its size depends on data"


def test_a_backward_gemm_that_tma_cannot_address_is_left_to_the_blas():
    with without_data():
        sizes = (16384, 1024), (4096, 1024), (4096,), (1001, 4096)
        args = [torch.empty(size, dtype=BF16, requires_grad=True) for size in sizes]
    (site,) = vendorfuse.explain(mlp, "sm90")(*args).sites
    assert [launch.kernel for launch in site.launches] == ["linear_hopper", "linear_epilogue"]


def test_with_dynamic_rows_the_add_goes_with_the_next_norm():
    def fn(x, gain, w):
        return normed(x + normed(x, gain, w), gain, w)

    args = rand(4, 64, dtype=BF16), rand(64, dtype=BF16), rand(64, 64, dtype=BF16)
    torch._dynamo.mark_dynamic(args[0], 0)
    assert lowered(vendorfuse.explain(fn, "sm90")(*args)) == ["rms_norm+linear", "add+rms_norm+linear"]


@pytest.mark.parametrize(("fn", "grad"), [(mlp, False), (mlp, True), (gated_mlp, True)])
def test_with_dynamic_rows_the_blas_takes_the_sizes_that_we_would_lose(fn, grad, monkeypatch):
    monkeypatch.setattr(hopper, "speed_up", lambda _, operands, __: hint(operands.a.shape[0]) / 50)
    weights = [test_linear.weight(*size) for size in [(72, 40), (72, 40), (40, 72)]]
    weights[1] = weights[1][:, 0].clone() if fn is mlp else weights[1]
    compiled, count = without_inductor(fn, dynamic=True), 1 + grad
    for rows, kernel, other in [(70, "linear", "linear_epilogue"), *[(20, "linear_epilogue", "linear")] * 2]:
        with launches() as ran:
            check(fn, rand(rows, 40, dtype=BF16), *weights, grad=grad, compiled=compiled)
        assert (ran[kernel], ran[other]) == (count, 0)
        compiled = without_recompiling(compiled)


def test_finding_the_reason_does_not_trouble_autograd():
    def fn(x, w):
        y = F.silu(F.linear((h := x * 2).chunk(2, -1)[0], w))
        return y, h.add_(1)

    (site,) = vendorfuse.explain(fn, "sm90")(rand(2, 20, 64).requires_grad_(), rand(32, 32)).sites
    assert site.kernel is None


def test_emulated_casts_allow_only_what_rounds_as_eager_does():
    options = {"vendorfuse.force": True, "emulate_precision_casts": True}
    args = test_linear.operands()
    assert lowered(vendorfuse.explain(lambda *args: F.gelu(F.linear(*args)), "sm90", options)(*args)) == ["linear"]
    assert not lowered(vendorfuse.explain(activated, "sm90", options)(*args))


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Max-autotune, with a clock on which a run takes what `costs` says for its kernel, and else 1."""
    costs, runs = {}, []

    def measure(sample, *args, measure=autotune._measure):
        def cold_us(steps, device):
            for step in steps.values():
                with launches() as ran:
                    step()
                runs.append(ran)
            return {"baseline": [1.0] * 3, "ours": [costs.get(op_of(sample.config).kernel, 1.0)] * 3}

        with mock.patch.object(autotune, "cold_us", cold_us):
            return measure(sample, *args)

    monkeypatch.setattr(autotune, "_measure", measure)
    monkeypatch.setattr(card, "name", lambda *_: "a card")
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(estimate, "can_time", lambda: True)
    with torch._inductor.config.patch(max_autotune_gemm=True):
        yield costs, runs


def sites_after_tuning(fn, *args, grad=False):
    torch.compiler.reset()
    with vendorfuse.record() as report:
        check(fn, *args, grad=grad, compiled=torch.compile(fn, backend=rest_in_eager))
    return [("+".join(site.patterns), site.kernel or site.reason) for site in report.sites]


@pytest.mark.parametrize(
    ("cost", "expected"), [(0.8, ("linear+quick_gelu", "linear")), (0.99, ("quick_gelu", "quick_gelu"))]
)
@pytest.mark.parametrize("grad", [False, True])
def test_only_a_clear_winner_is_chosen(cost, expected, grad, clock):
    costs, runs = clock
    costs["linear"] = cost
    assert sites_after_tuning(activated, *test_linear.operands(), grad=grad) == [expected]
    assert [ran["linear"] for ran in runs] == [0, 1]


@pytest.mark.parametrize(("mode", "timings"), [("max-autotune", True), ("reduce-overhead", False)])
def test_the_mode_switches_tuning_on(mode, timings, clock, monkeypatch):
    monkeypatch.setattr(availability, "has_inductor", lambda *_: False)  # whose own tuning takes a minute
    with torch._inductor.config.patch(max_autotune_gemm=False):
        torch.compile(activated, backend="vendorfuse", mode=mode)(*test_linear.operands())
    assert bool(clock[1]) == timings


def test_a_site_is_timed_once_and_a_damaged_record_only_costs_another(clock, tmp_path):
    costs, runs = clock
    costs["linear"] = 2.0
    args = rand(70, 64), rand(40, 64), rand(40, 64)
    for damaged, timings in ((False, 1), (False, 1), (True, 2)):
        autotune.own_timing.cache_clear()
        for record in list(tmp_path.rglob("vendorfuse/*")) * damaged:
            record.write_bytes(b"\xff")
        ((_, reason),) = sites_after_tuning(swiglu, *args)
        assert "0.50 times" in reason and len(runs) == 2 * timings


@pytest.mark.parametrize(("cost", "kernel"), [(0.8, "linear"), (1.1, "quick_gelu")])
def test_on_another_hopper_the_card_confirms_the_estimate(cost, kernel, clock, monkeypatch):
    monkeypatch.setattr(targets, "choose", lambda *_: replace(targets.named("sm90"), cores=114))
    monkeypatch.setattr(hopper, "speed_up", lambda *_: 1.1)
    clock[0]["linear"] = cost
    with torch._inductor.config.patch(max_autotune_gemm=False):
        sites = sites_after_tuning(activated, *test_linear.operands())
    assert [found for _, found in sites if found in ("linear", "quick_gelu")] == [kernel] and len(clock[1]) == 2


def test_a_timing_that_fails_costs_only_its_own_site(clock, monkeypatch):
    monkeypatch.delenv("VENDORFUSE_STRICT")
    monkeypatch.setattr(autotune, "_measure", lambda *_: 1 / 0)
    assert sites_after_tuning(activated, *test_linear.operands()) == [("quick_gelu", "quick_gelu")]


@pytest.mark.parametrize(("ours", "blas", "kernel"), [(0.8, 0.9, "linear"), (0.9, 0.8, "blas_accumulate")])
def test_the_add_goes_to_the_faster_of_our_kernel_and_the_blas(ours, blas, kernel, clock):
    clock[0].update(linear=ours, blas_accumulate=blas)
    sites = sites_after_tuning(block, rand(70, 64), rand(64, 64, scale=0.1), rand(64))
    assert sites == [("linear+add", kernel), ("rms_norm", "rms_norm_forward")]


def test_the_blas_never_writes_to_what_it_reads():
    h, w = rand(600, 512), rand(512, 512, scale=0.05)
    expected = h + h @ w
    assert dispatch.load_kernels(LINEAR_ACCUMULATE)
    ACCUMULATE(ACCUMULATE.args(h, h, h, w), OpConfig(), compile_tag("sm90"))
    torch.testing.assert_close(h, expected)


@pytest.fixture
def only_the_blas(monkeypatch):
    def speed_up(self, match, target, stored, original=estimate.Estimator.speed_up):
        if not match.op.autotuning:
            return original(self, match, target, stored)
        return 2.0 if match.op is LINEAR_ACCUMULATE else "it lost"

    monkeypatch.setattr(estimate.Estimator, "speed_up", speed_up)


def test_the_blas_adds_to_the_right_rows_of_a_view_whose_copy_inductor_drops(only_the_blas):
    def halves(x, y, w, gain):
        first, second = y.cumsum(0).chunk(2)
        residuals = torch.cat([y[70:]]), second.repeat(1, 1)
        return [F.rms_norm(h + F.linear(x * i, w), (64,), gain, 1e-6) for i, h in enumerate(residuals, 2)], first

    args = rand(70, 64), rand(140, 64), rand(64, 64, scale=0.1), rand(64)
    with vendorfuse.record() as report:
        results = torch.compile(halves, backend="vendorfuse")(*args)
    assert [site.kernel for site in report.sites].count("blas_accumulate") == 2
    torch.testing.assert_close(results, halves(*args), rtol=1e-4, atol=1e-4)


def test_the_blas_adds_into_a_dead_residual_with_no_copy(only_the_blas):
    from torch._inductor.utils import run_and_get_code

    args = rand(2, 35, 64), rand(64, 64, scale=0.1), rand(64)
    compiled = torch.compile(block, backend="vendorfuse")
    _, (code,) = run_and_get_code(compiled, *args)
    assert "blas_accumulate.default.for_layout(" in code and "clone" not in code.partition("def call")[2]
    check(block, *args, compiled=compiled)

    def still_needed(x, w, gain):
        return (residual := x.cumsum(0)) + F.linear(x, w), residual

    def its_own_input(x, w, gain):
        return (h := x.cumsum(0)) + F.linear(F.dropout(h, 0.1, False), w), (g := x.cumsum(1)).clone() + F.linear(g, w)

    def half_of_an_input(x, w, gain):
        return x.chunk(2)[1] + F.linear(x[:1], w)

    for fn in (still_needed, its_own_input, half_of_an_input, lambda x, w, gain: x + F.linear(x, w)):
        assert not lowered(vendorfuse.explain(fn, "sm90")(*args))


@pytest.mark.parametrize("fn", [test_gemv.gemma, test_gemv.halves, test_gemv.projection])
def test_max_autotune_times_gemv_on_a_target_without_cuda_graphs(fn, clock, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "metax")
    clock[0]["linear_decode"] = 0.5
    assert sites_after_tuning(fn, *test_gemv.arguments(2, BF16)) == [(test_gemv.CASES[fn], "linear_decode")]


@pytest.mark.parametrize(
    ("fn", "args"), [(activated, test_linear.operands), (test_gemv.gemma, lambda: test_gemv.arguments(2, BF16))]
)
def test_a_forced_kernel_is_checked_before_its_first_use(fn, args, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_TARGET", "sm80")
    monkeypatch.setenv("VENDORFUSE_FORCE", "1")
    monkeypatch.delenv("VENDORFUSE_SELF_CHECK")
    with launches() as ran:
        ((_, kernel),) = sites_after_tuning(fn, *args())
    assert ran[kernel] >= 2


@needs_gpu
def test_a_real_timing():
    args = rand(8192, 1024, dtype=BF16), rand(4096, 1024, dtype=BF16, scale=0.03), rand(4096, dtype=BF16)
    compiled = torch.compile(activated, backend="vendorfuse", mode="max-autotune-no-cudagraphs")
    with vendorfuse.record() as report:
        check(activated, *args, compiled=compiled)
    assert autotune.own_timing.cache_info().currsize and len(lowered(report)) == 1
