"""A fault of ours costs speed, never a result: one warning, a line in the report, and an error under strict."""

import contextlib
import dataclasses
import functools
import re
import warnings
from unittest import mock

import pytest
import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

import vendorfuse
from tests.support.compare import BF16, DEVICE, build, check, needs_gpu, rand
from tests.support.formulas import add_rms_norm, quick_gelu
from tests.support.formulas import norm_and_quick_gelu as block
from tests.support.observe import ROOT, launches, lowered, run_python, without_inductor
from vendorfuse import ops
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering.op import call, op_of
from vendorfuse.lowering.ops.linear.blas import ACCUMULATE
from vendorfuse.lowering.ops.linear.plan import GEMM
from vendorfuse.lowering.runtime import availability, fallback, self_check
from vendorfuse.lowering.tag import compile_tag

TARGET = vendorfuse.targets.target_of(DEVICE)
NO_INDUCTOR = "Inductor has no backend for the kunlunxin target"  # a notice for each of its graphs, and no fault
ERRORS = {
    "build": functools.partial(CompilationError, "", None, "injected"),
    "shared memory": functools.partial(OutOfResources, 2**20, 2**17, "injected shared memory"),
}


@pytest.fixture(autouse=True)
def lenient(monkeypatch):
    monkeypatch.delenv("VENDORFUSE_STRICT")
    assert availability.triton_problem() is None


@contextlib.contextmanager
def failing(kernels, error=ERRORS["build"]):
    """The kernels whose names match raise where Triton or Inductor would first find that they cannot run."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.interpreter import GridExecutor
    from triton.runtime.jit import JITFunction

    def broken(works):
        def method(kernel, *args, **kwargs):
            if re.match(kernels, kernel.fn.__name__):
                raise error()
            return works(kernel, *args, **kwargs)

        return method

    with contextlib.ExitStack() as stack:
        for owner, name in (GridExecutor, "__call__"), (JITFunction, "run"), (CachingAutotuner, "_make_launchers"):
            stack.enter_context(mock.patch.object(owner, name, broken(getattr(owner, name))))
        if re.match(kernels, "linear"):  # on a GPU, a replay goes past Triton
            stack.enter_context(mock.patch("vendorfuse.lowering.runtime.replay._Replay.__call__", side_effect=error()))
        yield


@contextlib.contextmanager
def one_fault(cause="injected"):
    """Assert that the block gives one warning, and that its report and table say the same."""
    with vendorfuse.record() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield report
    ours = [str(w.message) for w in caught if w.filename.startswith(str(ROOT / "vendorfuse"))]
    (warning,) = [message for message in ours if not message.startswith(NO_INDUCTOR)]
    assert re.search(f"({cause}).*Please report.*VENDORFUSE_STRICT=1", warning), warning
    (line,) = {line for line in (*report.fallbacks, *report.faults) if not line.startswith(NO_INDUCTOR)}
    assert warning.startswith(line) and line in str(report)


def arguments():
    return rand(6, 64), rand(6, 64), rand(64)


def functional(x, r, w):
    return ops.rms_norm(x, w, residual=r)


def plain(x, r, w):
    return torch.nn.functional.rms_norm(x + r, w.shape, w, 1e-6), x + r


def leniently(sample):
    """Its op as a function of its arguments, with fallbacks."""
    return lambda *args: call(args, sample.config, compile_tag(TARGET.name))


# While the graph is compiled: it goes to Inductor


def after(works):
    def broken(*args):
        works(*args)
        raise RuntimeError("injected")

    return broken


_SETTINGS = f"{type(TARGET).__module__}.{type(TARGET).__name__}"
STAGES = {
    "searching": "vendorfuse.compiler.patterns.find",
    "matching": "vendorfuse.compiler.patterns.quick_gelu._describe",
    "choosing": "vendorfuse.lowering.runtime.availability.why_faulty",
    "rewriting": "vendorfuse.compiler.passes.rewrite._redirect",
    "forward settings": f"{_SETTINGS}.norm_forward",
    "backward settings": f"{_SETTINGS}.norm_backward",
}


def failing_in(stage):
    patch = mock.patch(STAGES[stage])
    return mock.patch(STAGES[stage], after(patch.get_original()[0]))


@pytest.mark.parametrize("stage", [pytest.param(s, marks=[pytest.mark.smoke] * (s == "rewriting")) for s in STAGES])
def test_a_fault_in_the_compile_sends_the_graph_to_inductor(stage):
    with failing_in(stage):
        with pytest.raises(Exception, match="injected"):
            check(block, *arguments(), grad=True, compiled=build(block, options={"vendorfuse.strict": True}))
        torch.compiler.reset()
        with one_fault() as report, launches() as ran:
            check(block, *arguments(), grad=True)
    assert report.fallbacks and not lowered(report) and not ran


# Inductor does not trace into an interpreted kernel's op, so there its settings are first needed at the launch.
@pytest.mark.parametrize("stage", ["searching", pytest.param("backward settings", marks=needs_gpu)])
def test_a_functional_call_in_such_a_graph_goes_to_inductor_too(stage):
    with failing_in(stage), one_fault() as report, launches() as ran:
        check(plain, *arguments(), grad=True, compiled=build(functional))
    assert report.fallbacks and not ran


def test_the_same_fault_in_another_graph_gives_no_second_warning():
    with failing_in("matching"), one_fault() as report:
        for _ in range(2):
            torch.compiler.reset()
            check(block, *arguments(), grad=True)
    assert len(report.fallbacks) == 2


def test_a_fault_that_is_not_ours_is_raised():
    def users_pass(graph):
        raise RuntimeError("the user's own")

    with pytest.raises(Exception, match="the user's own"), vendorfuse.record() as report:
        build(block, options={"post_grad_custom_post_pass": users_pass})(*arguments())
    assert not report.fallbacks and not fallback._warned


# When a kernel is built or launched


ROUTES = {
    "Inductor": lambda: (block, build(block)),
    "no Inductor": lambda: (block, build(block, options={"vendorfuse.target": "kunlunxin"})),
    "functional": lambda: (plain, functional),
}


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("kernel", ["rms_norm_forward", "rms_norm_backward"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_kernel_that_cannot_run(route, kernel, error, monkeypatch):
    with failing(kernel, ERRORS[error]):
        fn, compiled = ROUTES[route]()
        with one_fault():
            for _ in range(2):
                check(fn, *arguments(), grad=True, compiled=compiled)

        torch.compiler.reset()
        monkeypatch.setenv("VENDORFUSE_STRICT", "1")
        monkeypatch.setattr(fallback, "_failed", {})
        with pytest.raises(Exception, match="injected"):
            check(fn, *arguments(), grad=True, compiled=compiled)


@pytest.mark.parametrize("option", [False, True])
def test_the_strict_option_reaches_the_launch_and_wins_over_the_variable(option, monkeypatch):
    monkeypatch.setenv("VENDORFUSE_STRICT", str(not option))
    compiled = build(block, options={"vendorfuse.target": "kunlunxin", "vendorfuse.strict": option})
    with failing("rms_norm_backward"), pytest.raises(CompilationError) if option else one_fault():
        check(block, *arguments(), grad=True, compiled=compiled)


def test_settings_that_fail_in_a_functional_call():
    with failing_in("forward settings"), one_fault():
        check(plain, *arguments(), grad=True, compiled=functional)


def test_the_other_kernels_stay_and_later_graphs_leave_the_site_to_inductor():
    tries = mock.Mock(side_effect=ERRORS["build"])
    with failing("rms_norm_forward", tries), one_fault() as report, launches() as ran:
        for _ in range(2):
            check(plain, *arguments(), grad=True, compiled=functional)
        check(block, *arguments(), compiled=without_inductor(block))
    assert tries.call_count == 1 and ran["rms_norm_backward"] == 2 and ran["quick_gelu"] == 1
    assert lowered(report) == ["quick_gelu"] and "rms_norm_forward failed" in report.sites[0].reason


def test_a_failure_is_tied_to_an_ops_own_kernel_ops_and_not_to_their_names():
    def faulty():
        samples = (example.sample(6, 64, BF16) for example in fused_ops.examples(TARGET))
        return {op_of(s.config).name for s in samples if availability.why_faulty(s.args, s.config, TARGET, False)}

    fallback._failed[dataclasses.replace(GEMM, name="rms_norm_of_another_op")] = "injected"
    assert not faulty()
    fallback._failed[ACCUMULATE] = "injected"
    assert faulty() == {"linear", "low_rank"}


def test_a_graph_that_has_already_changed_its_inputs_is_not_run_again():
    def fn(x, r, w):
        x.add_(1)
        y = add_rms_norm(x, r, w)[0]
        return y, r.mul_(2) + 1

    with failing("rms_norm_forward"), one_fault():
        check(fn, *arguments())


def test_an_op_that_overwrites_its_input():
    with failing("quick_gelu"), one_fault(), torch.inference_mode():
        x = rand(6, 64)
        wanted = quick_gelu(x)
        assert torch.equal(ops.quick_gelu(x, out=x), wanted)


def test_running_out_of_device_memory_is_the_callers_to_handle():
    with failing("rms_norm", torch.OutOfMemoryError), pytest.raises(torch.OutOfMemoryError):
        functional(*arguments())
    with launches() as ran:
        functional(*arguments())
    assert ran


def test_the_check_of_a_kernel_is_not_fooled_by_its_fallback():
    sample = next(fused_ops.examples(TARGET)).sample(3, 64, BF16)
    with failing("rms_norm_backward"):
        with one_fault():
            self_check.run(leniently(sample), self_check.arguments(sample, torch.device(DEVICE), True))
        assert "does not build or run" in self_check.compare(sample, TARGET.name, torch.device(DEVICE), True)


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU, the tests above take this path")
@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(
            ["other_graphs", "a_cached_backward", "through_inductor"], marks=[pytest.mark.slow, pytest.mark.smoke]
        ),
        pytest.param(["every_example"], marks=pytest.mark.slow),
    ],
    ids="+".join,
)
def test_kernels_that_inductor_launches(parts):
    out, _ = run_python("-m", "tests.scripts.offline_faults", *parts, TORCHINDUCTOR_COMPILE_THREADS="1")
    assert "done" in out


# Every kernel op's fallback


class Comparing(torch.utils._python_dispatch.TorchDispatchMode):
    """Runs each kernel op as it is and then with all kernels failing."""

    seen = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        written = [declared.is_write for declared in op._schema.arguments]
        copies = [arg.clone() if is_written and torch.is_tensor(arg) else arg for arg, is_written in zip(args, written)]
        results = op(*args, **kwargs or {})
        if op.namespace == "vendorfuse" and op.name() != "vendorfuse::blas_accumulate":
            assert not fallback._failed
            with failing(""), pytest.warns(UserWarning, match="injected"):
                others = op(*copies)
            found = results or [arg for arg, is_written in zip(args, written) if is_written and arg is not None]
            others = others or [arg for arg, is_written in zip(copies, written) if is_written and arg is not None]
            fallback._failed.clear(), fallback._warned.clear()
            self.seen += 1
            if op.name() == "vendorfuse::flash_attention_forward":  # its second result is the first's rounding error
                found, others = ([out, out + rest, lse] for out, rest, lse in (found, others))
            for got, wanted in zip(*map(torch.utils._pytree.tree_leaves, (others, found)), strict=True):
                # Codes are compared as bits, which may land on a neighbour.
                scale = 1 if wanted.dtype == torch.int8 else 0.02 * wanted.abs().max().item()
                torch.testing.assert_close(got, wanted, rtol=0, atol=scale, check_stride=True)
        return results


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("example", list(fused_ops.examples(TARGET)), ids=lambda example: example.name)
def test_a_fallback_gives_what_its_kernel_gives(example, transposed):
    """Statistics and strides too: the next kernel and Inductor's code rely on them."""
    sample = example.sample(8, 64, BF16)
    args = self_check.arguments(sample, torch.device(DEVICE), backward=True)
    if transposed:
        args = args._make([args[0].detach().mT.contiguous().mT.requires_grad_(args[0].requires_grad), *args[1:]])
    with Comparing() as comparing:
        self_check.run(leniently(sample), args)
    assert comparing.seen >= 1 + args[0].requires_grad
