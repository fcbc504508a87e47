"""See which of our kernels really ran: a silent fallback passes every numeric test."""

import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import vendorfuse
from tests.support.compare import BF16, DEVICE, build, check
from vendorfuse.compiler.options import parse
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.compiler.report.model import publish
from vendorfuse.lowering import targets
from vendorfuse.lowering.runtime import self_check
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off
from vendorfuse.lowering.runtime.recording import launches_of

ROOT = Path(__file__).parents[2]
needs_hopper = pytest.mark.skipif(targets.detect(torch.device(DEVICE)).name != "sm90", reason="needs an sm90 card")
_OURS = re.compile(
    r"((?:rms_norm|vector_norm|rope)_(?:forward|backward)|rms_norm_dots|sum_rows|quick_gelu|rope_(?:pair|cat)"
    r"|low_rank_product|copy_columns"
    r"|attention_(?:decode|join|forward|backward|backward_keys)|experts_(?:decode|route)"
    r"|linear_(?:plain|hopper|cdna|decode|join|epilogue))(_\d+)?"
)


def _names(kernel):
    """A GEMM also counts as `linear`, which is what a site calls any of them."""
    return [kernel, "linear"] if kernel in ("linear_plain", "linear_hopper", "linear_cdna") else [kernel]


class _Profiles:
    """Torch runs one profile at a time, so a block inside another ends the outer one's and starts the next."""

    def __init__(self):
        self.counters, self._profile = [], None

    def switch(self, counters):
        if self._profile:
            torch.cuda.synchronize()
            self._profile.stop()
            names = (event.name() for event in self._profile.profiler.kineto_results.events())
            ours = [name for found in map(_OURS.fullmatch, names) if found for name in _names(found[1])]
            for counts in self.counters:
                counts.update(ours)
        self.counters, self._profile = counters, None
        if counters:
            self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self._profile.start()


_profiles = _Profiles()


@contextlib.contextmanager
def launches():
    """A Counter of our kernels' names, complete once the block ends."""
    counts = Counter()
    if DEVICE == "cuda":
        _profiles.switch([*_profiles.counters, counts])
        try:
            yield counts
        finally:
            _profiles.switch(_profiles.counters[:-1])
        return

    from triton.runtime.interpreter import GridExecutor

    run = GridExecutor.__call__

    def counted(kernel, *args, **kwargs):
        counts.update(_names(kernel.fn.__name__))
        return run(kernel, *args, **kwargs)

    with mock.patch.object(GridExecutor, "__call__", counted):
        yield counts


def recorded(target, sample, layout="dense"):
    """The launches of a sample's forward and backward. The layout is that of its matrices."""
    mode = FakeTensorMode(shape_env=ShapeEnv())

    def make(wanted):
        empty = functools.partial(torch.empty, dtype=wanted.dtype, device="meta")
        if layout == "dynamic":
            return mode.from_tensor(empty(wanted.shape), static_shapes=False)
        if layout == "dense" or len(wanted.shape) != 2:
            return empty(wanted.shape)
        rows, width = wanted.shape
        return empty(rows, 2 * width)[:, ::2] if layout == "stepped" else empty(rows // 4, 6, width)[:, :4]

    return launches_of(self_check.caller(sample, target), *sample.tensors(make, backward=True))


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def lowered(report):
    return ["+".join(site.patterns) for site in report.sites if site.kernel]


@contextlib.contextmanager
def backward_passes():
    """A list with the launches of each, since a GEMM has the same name in both directions."""
    passes = []

    def counted(run):
        def call(outputs, *args, **kwargs):
            first = outputs if isinstance(outputs, torch.Tensor) else outputs[0]
            if is_fake(first) or torch._C._current_graph_task_id() != -1:  # it is traced, or part of another
                return run(outputs, *args, **kwargs)
            with launches() as ran:
                passes.append(ran)
                return run(outputs, *args, **kwargs)

        return call

    with mock.patch.multiple(
        torch.autograd, grad=counted(torch.autograd.grad), backward=counted(torch.autograd.backward)
    ):
        yield passes


@contextlib.contextmanager
def fusing(*patterns, backward=False):
    """Assert that exactly these kinds of site are lowered in the block or test, and that their kernels run."""
    trains_linears = backward and any("linear" in pattern and "low_rank" not in pattern for pattern in patterns)
    watching = backward_passes() if trains_linears else contextlib.nullcontext()
    with vendorfuse.record() as report, launches() as ran, watching as passes:
        yield report
    assert set(lowered(report)) == set(patterns), report
    kernels = {site.kernel for site in report.sites} - {None, "sdpa"}  # that one is torch's
    assert kernels <= set(ran) and bool(ran) == bool(kernels), ran
    if backward:
        assert all(ran[re.sub("forward|cat$", "backward", kernel)] for kernel in kernels), ran
        assert "quick_gelu" not in kernels or ran["quick_gelu"] >= 2, ran
    if trains_linears:
        assert passes and "linear" in kernels, f"no backward ran through a linear: {ran}"
        # The backward of a second linear is our GEMM. All the others belong to the BLAS.
        has_down = any(site.kernel and site.patterns.count("linear") > 1 for site in report.sites)
        assert any(counts["linear"] for counts in passes) == has_down, f"the backward launched {passes}"


def rest_in_eager(gm, inputs):
    """A backend of our pass alone: Inductor takes seconds, and rounds in its own way."""
    publish(fuse(gm, parse(None)))
    return gm.forward


def without_inductor(fn, **options):
    return torch.compile(fn, backend=rest_in_eager, fullgraph=True, **options)


def check_fused(fn, patterns, *args, grad=False, inductor=False):
    """fn is one site of these patterns, and both its kernels and its PyTorch reference meet the accuracy rule."""
    compiled = build(fn) if inductor else without_inductor(fn)
    with fusing(patterns, backward=bool(grad)) as report:
        check(fn, *args, grad=grad, compiled=compiled)
    assert len(report.sites) == 1 and not report.near_misses, report
    if not inductor:
        with kernels_switched_off():
            check(fn, *args, grad=grad, compiled=compiled)


def share_of_other_bits(fn, *args):
    """Of the first result. Rounding at other points than the graph does changes about a quarter of the values."""
    with launches() as ran:
        results = without_inductor(fn)(*args), fn(*args)
    assert ran
    got, eager = (result[0] if isinstance(result, tuple) else result for result in results)
    return float((got.to(BF16) != eager.to(BF16)).float().mean())


def sample(*axes, every):
    """The product of the axes. The default run takes one case in `every`; `make test-all` takes them all.

    Each case taken has the values, and then the pairs of values, that have been taken least. So no value of an axis
    comes twice before all have come once.
    """
    places = list(itertools.product(*(range(len(axis)) for axis in axes)))
    values = {place: list(enumerate(place)) for place in places}
    pairs = {place: list(itertools.combinations(values[place], 2)) for place in places}
    left, uses = {place: index for index, place in enumerate(places)}, Counter()

    def staleness(place, start):
        distance = (left[place] - start) % len(places)  # so that a few cases are not all from the top of a long axis
        return sorted(uses[value] for value in values[place]), sum(uses[pair] for pair in pairs[place]), distance

    for start in range(0, len(places), every):
        taken = min(left, key=functools.partial(staleness, start=start))
        del left[taken]
        uses.update(values[taken] + pairs[taken])
    cases = zip(places, itertools.product(*axes), strict=True)
    return [pytest.param(*case, marks=[pytest.mark.exhaustive] * (place in left)) for place, case in cases]


def run_python(*args, **env):
    """Run a fresh interpreter without the tests' own settings, and return its stdout and stderr."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith("VENDORFUSE_") and k != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, *map(str, args)], env=clean | env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, done.stderr
