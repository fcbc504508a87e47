"""Random programs of our patterns, their respellings and their near misses.

GENERATED=route:count, as in GENERATED=inductor:300, makes `test_random_programs` run that alone. The routes:

    definitions  the ops' PyTorch definitions, and the rest in eager
    kernels      our kernels, and the rest in eager
    inductor     the whole backend
"""

import os
import random
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

import compare
import vendorfuse
from compare import build, check
from observe import launches
from program_blocks import COUNTED, generate
from vendorfuse.compiler.fuse import fuse
from vendorfuse.compiler.options import parse
from vendorfuse.lowering.availability import kernels_switched_off

ROUTES = ("definitions", "kernels", "inductor")
RUNS = ["definitions:30", *(pytest.param(run, marks=pytest.mark.slow) for run in ("definitions:70", "kernels:25"))]


def gradients(p):
    return tuple(p.trained) if p.training else False


def is_well_posed(p):
    """Whether eager runs it, without gradients if need be, and overflows nowhere that float64 does not."""
    args = list(p.inputs.values())
    try:
        eager = compare._run(p.function(), args, gradients(p))
        exact = compare._run(p.function(for_float64=True), args, gradients(p), eager.upstream, wide=True)
    except RuntimeError:
        was_training, p.training = p.training, False
        return was_training and is_well_posed(p)
    if any(f"gradient {i}" in eager.values for i in range(len(args)) if i not in p.trained):
        return False  # an update made an input part of the graph, and no compiled function has its gradient
    return all(torch.equal(v.double().isfinite(), exact.values[k].double().isfinite()) for k, v in eager.values.items())


def check_program(p, route):
    def run(compiled):
        check(fn, *p.inputs.values(), grad=gradients(p), compiled=compiled, reference=p.function(for_float64=True))

    def rest_in_eager(gm, inputs):
        sites[:] = fuse(gm, parse(None)).sites  # `record` would rehearse every launch
        return kernels_switched_off()(gm.forward) if route == "definitions" else gm.forward

    torch.compiler.reset()
    fn, sites = p.function(), []
    with launches() as ran:
        if route == "inductor":
            with vendorfuse.record() as report:
                run(build(fn, dynamic=p.dynamic))
            sites = report.sites
        else:
            run(torch.compile(fn, backend=rest_in_eager, fullgraph=True, dynamic=p.dynamic))

    found = Counter(pattern for site in sites if site.kernel for pattern in site.patterns)
    assert not p.least - found, f"not found: {p.least - found}; {[site.reason for site in sites]}"
    assert all(sum(found[name] - p.most[name] for name in kind) <= 0 for kind in COUNTED), f"too many: {found}"
    if route == "kernels":  # Inductor drops those whose results are not read
        assert {site.kernel for site in sites if site.kernel} <= set(ran)
    assert bool(ran) == (route != "definitions" and bool(found))


@pytest.mark.parametrize("run", [os.environ["GENERATED"]] if os.environ.get("GENERATED") else RUNS)
def test_random_programs(run):
    route, _, count = run.partition(":")
    assert route in ROUTES and count.isdigit(), f"GENERATED must be route:count, with a route of {ROUTES}"

    @seed(int(count))
    @settings(
        max_examples=int(count), deadline=None, database=None, suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # each step of shrinking would be a compile, and the programs are short
    )  # fmt: skip
    # All seeds of a range: left to itself, Hypothesis draws others whenever a constant in our source changes.
    @given(st.sampled_from(range(int(count), 2 * int(count))))
    def holds(program_seed):
        p = generate(random.Random(program_seed))
        torch.manual_seed(0)
        assume(is_well_posed(p))
        note(repr(p))
        check_program(p, route)

    holds()
