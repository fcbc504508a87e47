"""What works under Inductor works here: modes, options, dynamic shapes, autocast and checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import vendorfuse
from tests.support.compare import BF16, DEVICE, build, check, needs_gpu, rand, without_recompiling
from tests.support.formulas import add_rms_norm, quick_gelu, rms_norm
from tests.support.observe import fusing, launches


def arguments(rows=6, width=64, dtype=torch.float32):
    return rand(rows, width, dtype=dtype), rand(rows, width, dtype=dtype), rand(width, dtype=dtype)


def block(x, r, w):
    y, total = add_rms_norm(x, r, w)
    return quick_gelu(y), total


@pytest.mark.smoke
@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_mode(mode):
    compiled = build(block, mode=mode)
    with fusing("add+rms_norm", "quick_gelu", backward=True):
        for _ in range(3):  # CUDA graphs warm up, record, then replay
            torch.compiler.cudagraph_mark_step_begin()
            check(block, *arguments(), grad=True, compiled=lambda *args: [t.clone() for t in compiled(*args)])


@needs_gpu
def test_reduce_overhead_replays_a_cuda_graph_with_dynamic_rows():
    from torch._inductor.cudagraph_trees import get_manager

    compiled = build(block, mode="reduce-overhead", dynamic=True)
    with fusing("add+rms_norm", "quick_gelu"):
        for rows in (6, 6, 6, 40, 40, 40):
            check(block, *arguments(rows), compiled=lambda *args: [t.clone() for t in compiled(*args)])
    assert len(list(get_manager(0, create_if_none_exists=False).get_roots())) == 2


@needs_gpu
def test_inductor_may_pad_the_rows_it_hands_over():
    """It widens a row of 1500 to 1504 in buffers of its own."""

    def fn(x, r, w):
        return add_rms_norm(x.sin(), r.cos(), w)

    with fusing("add+rms_norm", backward=True):
        check(fn, *arguments(300, 1500), grad=True)


@pytest.mark.smoke
def test_inductors_options_and_the_users_own_pass_arrive():
    seen = []
    options = {"post_grad_custom_post_pass": seen.append, "vendorfuse.force": True}
    with fusing("add+rms_norm"):
        check(add_rms_norm, *arguments(), compiled=build(add_rms_norm, options=options))
    assert seen


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"vendorfuse.targt": "sm90"}, {}, "vendorfuse.targt.*vendorfuse.target, vendorfuse.disable"),
        ({"vendorfuse.target": "h100"}, {}, "'h100'.*sm80, sm90, sm100, generic, cpu"),
        ({"vendorfuse.disable": ["add", "relu"]}, {}, "'relu'.*rms_norm, layer_norm, quick_gelu, .*add"),
        ({"vendorfuse.force": "maybe"}, {}, "'maybe'.*true"),
        ({}, {"VENDORFUSE_TARGET": "tpu"}, "VENDORFUSE_TARGET.*'tpu'.*sm90"),
        ({}, {"VENDORFUSE_STRICT": "2"}, "VENDORFUSE_STRICT.*'2'"),
        ({"max_autotun": True}, {}, "max_autotun.*known options"),
    ],
)
def test_unknown_option_lists_the_valid_ones(options, env, message, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_STRICT", "0")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Exception, match=message):
        build(add_rms_norm, options=options)(*arguments())
    with pytest.raises((ValueError, RuntimeError), match=message):
        vendorfuse.explain(add_rms_norm, options=options)(*arguments())


def test_disabling_add_still_fuses_the_norm(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_DISABLE", "add, quick_gelu")
    with fusing("rms_norm") as report:
        check(block, *arguments())
    assert report.sites[1].reason == "the pattern quick_gelu is disabled"


def test_an_option_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("VENDORFUSE_DISABLE", "rms_norm")
    with fusing("add+rms_norm"):
        build(add_rms_norm, options={"vendorfuse.disable": ""})(*arguments())


def test_the_cpu_target_reports_and_leaves_the_graph_to_inductor():
    with fusing() as report:
        check(block, *arguments(), compiled=build(block, options={"vendorfuse.target": "cpu"}))
    assert [site.reason for site in report.sites] == ["the cpu target has no kernels"] * 2


def test_float64_is_reported_and_left_to_inductor():
    with fusing() as report:
        check(quick_gelu, rand(4, 8, dtype=torch.float64))
    assert "float64" in report.sites[0].reason


def test_emulated_precision_keeps_only_kernels_that_round_as_the_graph_does():
    with fusing("add+rms_norm") as report:
        build(block, options={"emulate_precision_casts": True})(*arguments(dtype=BF16))
    assert "emulate_precision_casts" in report.sites[1].reason


@pytest.mark.smoke
def test_a_new_row_count_does_not_recompile_in_training():
    def fn(x, r, w):
        y, total = block(x.unflatten(0, (2, -1)), r.unflatten(0, (2, -1)), w)
        return rms_norm(y.flatten(0, 1), w), total

    compiled = build(fn, dynamic=True)
    with fusing("add+rms_norm", "quick_gelu", "rms_norm", backward=True):
        check(fn, *arguments(6), grad=True, compiled=compiled)
        for rows in (4, 130, 1500):
            check(fn, *arguments(rows), grad=True, compiled=without_recompiling(compiled))


def test_a_symbolic_width_is_right_at_any_size():
    compiled = build(block, dynamic=True)
    with fusing("add+rms_norm", "quick_gelu", backward=True):
        check(block, *arguments(5, 256), grad=True, compiled=compiled)
        for width in (3, 255, 257, 3000):
            check(block, *arguments(7, width), grad=True, compiled=without_recompiling(compiled))


@pytest.mark.smoke
@pytest.mark.parametrize("dynamic", [None, True])
def test_eps_changes_between_calls(dynamic):
    compiled, x, w = build(rms_norm, dynamic=dynamic), rand(6, 64, scale=0.1), rand(64)
    for eps in (1e-6, 1e-2, 0.5):
        with fusing("rms_norm") as report:
            check(rms_norm, x, w, eps, compiled=compiled)
        assert len(report.sites) == 1  # a restarted analysis is not counted twice


def test_an_eps_that_keeps_changing_stops_recompiling():
    compiled, x, w = build(rms_norm, dynamic=True), rand(6, 64, scale=0.1), rand(64)
    with fusing("rms_norm") as report:
        for step in range(1, 12):
            check(rms_norm, x, w, step / 64, compiled=compiled)
    assert "keeps recompiling" in report.sites[-1].reason


@pytest.mark.parametrize("divisor", [lambda x: 64, lambda x: float(x.shape[-1])])
def test_a_constant_that_fits_only_the_present_width_is_guarded(divisor):
    def fn(x):
        return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) * (1 / divisor(x)) + 1e-6)

    compiled = build(fn, dynamic=True)
    with fusing("rms_norm"):
        check(fn, rand(6, 64), compiled=compiled)
        check(fn, rand(6, 48), compiled=compiled)


@pytest.mark.usefixtures("norms_only")
def test_autocast_keeps_the_dtype_that_type_as_asks_for():
    def fn(x, r, w):
        y = rms_norm(x, w)
        with torch.autocast(DEVICE, BF16):
            return F.linear(y, r).type_as(y)

    with fusing("rms_norm"):
        check(fn, *arguments())


def test_a_symbolic_slope_is_guarded():
    def fn(x, slope):
        return x * torch.sigmoid(slope * x)

    compiled = build(fn, dynamic=True)
    with fusing("quick_gelu"):
        check(fn, rand(6, 64), 1.702, compiled=compiled)
    with fusing():
        check(fn, rand(6, 64), 1.5, compiled=compiled)


def test_a_row_count_that_depends_on_data():
    def fn(x, r, w):
        return rms_norm(x[r[:, 0] > 0].repeat(2, 1, 1), w)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), fusing("rms_norm", backward=True):
        compiled, (x, r, w) = build(fn), arguments()
        check(fn, x, r, w, grad=(0, 2), compiled=compiled)
        check(fn, x, -r.abs(), w, grad=(0, 2), compiled=compiled)


@pytest.mark.smoke
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.usefixtures("norms_only")
def test_autocast(inside):
    def layer(x, r, w, a, b):
        y, total = add_rms_norm(F.linear(x, a), r, w)
        return quick_gelu(F.linear(y, a)), F.linear(y, b), total

    def autocasting(fn):
        def call(*args):
            with torch.autocast(DEVICE, BF16):
                return fn(*args)

        return call

    compiled = build(autocasting(layer)) if inside else autocasting(build(layer))
    weights = rand(64, 64, scale=0.1), rand(64, 64, scale=0.1)
    with fusing("add+rms_norm", "quick_gelu", backward=True):
        check(autocasting(layer), *arguments(), *weights, grad=True, compiled=compiled)


@pytest.mark.smoke
def test_graph_break():
    def fn(x, r, w):
        y, total = add_rms_norm(x, r, w)
        torch._dynamo.graph_break()
        return quick_gelu(y), total

    with fusing("add+rms_norm", "quick_gelu", backward=True):
        check(fn, *arguments(), grad=True, compiled=torch.compile(fn, backend="vendorfuse"))


@pytest.mark.smoke
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_our_kernels(reentrant):
    def region(x, r, w):
        return block(x, r, w)[0] @ r.t()

    def fn(x, r, w):
        return checkpoint(region, x, r, w, use_reentrant=reentrant)

    compiled = build(fn)
    with fusing("add+rms_norm", "quick_gelu", backward=True):
        check(region, *arguments(), grad=True, compiled=compiled)
    with launches() as ran:
        compiled(*(t.requires_grad_() for t in arguments())).sum().backward()
    assert ran["rms_norm_forward"] == 2


def test_inference_mode():
    with torch.inference_mode(), fusing("add+rms_norm", "quick_gelu"):
        check(block, *arguments())


def test_a_custom_backward_around_a_pattern_is_kept():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return quick_gelu(x)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    with fusing("rms_norm", backward=True):
        check(lambda x, r, w: rms_norm(Reversed.apply(x), w), *arguments(), grad=True)


def test_torch_func_goes_to_inductor_with_a_reason():
    with fusing() as report:
        check(lambda x, r, w: torch.vmap(lambda row: rms_norm(row, w))(x), *arguments())
    assert "torch.func" in report.fallbacks[0]


@pytest.mark.smoke
def test_an_update_of_an_input_stays_after_its_readers_on_the_cpu():
    """Stock Inductor gets this wrong before torch 2.14."""

    def fn(table, x, y):
        gate = table.chunk(6, -1)[0]
        total = y + gate * x
        gate.mul_(1.5)
        total = total + table.chunk(6, -1)[1] * y
        return total, total - total.sum(-1, keepdim=True)

    table, x, y = torch.randn(11, 288), torch.randn(3, 11, 48), torch.randn(3, 11, 48)
    torch.testing.assert_close(build(fn)(table.clone(), x, y), fn(table, x, y), rtol=1e-4, atol=1e-4)
