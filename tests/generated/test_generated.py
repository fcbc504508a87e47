"""Random programs of our patterns, their respellings and their near misses.

GENERATED=route:count, as in GENERATED=inductor:300, makes `test_random_programs` run that alone. The routes:

    references   the ops' PyTorch references, and the rest in eager
    kernels      our kernels, and the rest in eager
    inductor     the whole backend

With `:autocast` after the count, each program is written inside `torch.autocast`. With a kind there, such as
`:scales`, it is of that kind: see `program_generator.KINDS`.
It stops at the first failure. `sweep_programs.py` runs a range of seeds to its end.
"""

import os
import random
import re
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

from tests.generated import many_draws
from tests.generated.program_generator import COUNTED, KINDS, generate
from tests.generated.programs import Program
from tests.support import compare
from tests.support.compare import check
from tests.support.observe import launches
from vendorfuse.compiler.options import parse
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.compiler.select import choose
from vendorfuse.lowering.runtime.dispatch import kernels_switched_off

ROUTES = ("references", "kernels", "inductor")
SLOW_RUNS = ("references:70", "kernels:25", "kernels:20:autocast", "kernels:15:quantized", "kernels:16:attention")
RUNS = ["references:30", *(pytest.param(run, marks=pytest.mark.slow) for run in SLOW_RUNS)]


def is_well_posed(p):
    """Whether eager runs it, without gradients if need be, and overflows nowhere that float64 does not."""
    args = list(p.inputs.values())
    try:
        if p.updates_an_output:  # the reference saves copies, which would hide an update inside the program too
            compare._run(p.function(), args, p.gradients)
        eager = compare._run(p.reference(), args, p.gradients)
        exact = compare._run(p.reference(for_float64=True), args, p.gradients, eager.upstream, wide=True)
    except RuntimeError:
        was_training, p.training = p.training, False
        return was_training and is_well_posed(p)
    if any(f"gradient {i}" in eager.values for i in range(len(args)) if i not in p.trained):
        return False  # an update made an input part of the graph, and no compiled function has its gradient
    return all(torch.equal(v.double().isfinite(), exact.values[k].double().isfinite()) for k, v in eager.values.items())


def parts(match):
    """Its patterns and, for a linear, what the op is given to do: the names alone would not show a gate left out."""
    if "linear" not in match.patterns:
        return match.patterns
    config, args = match.config, match.args
    is_gemv = match.op.name == "gemv"
    up = config.activation and args.weight1 if match.op.name == "low_rank" else args.up or config.gate_half is not None
    return (
        *match.patterns,
        *[f"linear+{config.activation}"] * bool(config.activation),
        *["linear+gate"] * bool(up),
        *["linear+down"] * bool(getattr(args, "down", None)),
        *["linear+add"] * bool(args.addend if is_gemv else args.residual),
        *["norm+linear"] * (len(args.linears) if is_gemv and config.norm else 0),
    )


def check_values(p, compiled):
    """False if autograd refuses, as it may once an output is updated."""
    torch.manual_seed(0)  # of the upstream gradients
    reference = p.reference(for_float64=True)
    try:
        check(p.reference(), *p.inputs.values(), grad=p.gradients, compiled=p.called(compiled), reference=reference)
    except RuntimeError as error:
        if not (p.updates_an_output and re.search("modified (by an )?inplace", str(error))):
            raise
        return False
    return True


def compile_program(p, route):
    def rest_in_eager(gm, inputs):
        fuse(gm, parse(None))
        return kernels_switched_off()(gm.forward) if route == "references" else gm.forward

    torch.compiler.reset()
    backend = "vendorfuse" if route == "inductor" else rest_in_eager
    return torch.compile(p.function(), backend=backend, fullgraph=True, dynamic=p.dynamic)


def check_program(p, route):
    """The sites that were lowered, or None if autograd refuses."""

    def noting(*args):
        decisions[:] = decide(*args)
        return decisions

    decide, decisions, inexact = choose.decide, [], None
    with launches() as ran, mock.patch.object(choose, "decide", noting):
        try:
            has_gradients = check_values(p, compile_program(p, route))
        except AssertionError as error:
            inexact = error  # a wrong match, if there is one, says more

    matches = [decision.match for decision in decisions if not decision.reason]
    found = Counter(part for match in matches for part in parts(match))
    missed = p.least - found - (p.not_in_prologue if found["norm+linear"] else Counter())
    if not p.training:  # which may have been decided after the block was written
        del missed["linear+down"]
    assert not missed, f"not found: {missed}; {[decision.reason for decision in decisions]}"
    assert all(sum(found[name] - p.most[name] for name in kind) <= 0 for kind in COUNTED), f"too many: {found}"
    if inexact:
        raise inexact
    kernels = {match.op.kernel for match in matches} - {"blas_accumulate", "sdpa"}
    if route == "kernels":  # Inductor drops those whose results are not read
        assert kernels <= set(ran), f"launches: {ran}"
    assert bool(ran) == (route != "references" and bool(kernels)), f"launches: {ran}"
    return matches if has_gradients else None


@pytest.mark.parametrize("run", [os.environ["GENERATED"]] if os.environ.get("GENERATED") else RUNS)
def test_random_programs(run):
    parsed = re.fullmatch(rf"({'|'.join(ROUTES)}):(\d+)(:autocast)?(?::({'|'.join(KINDS)}))?", run)
    assert parsed, f"GENERATED must be route:count[:autocast][:kind], with one of {ROUTES} and one of {tuple(KINDS)}"
    route, count, autocast, kind = parsed.groups()
    lowered = []

    @seed(int(count))
    @settings(
        max_examples=int(count), deadline=None, database=None, suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # each step of shrinking would be a compile, and the programs are short
    )  # fmt: skip
    # All seeds of a range: left to itself, Hypothesis draws others whenever a constant in our source changes.
    @given(st.sampled_from(range(int(count), 2 * int(count))))
    def holds(program_seed):
        p = generate(random.Random(program_seed), autocast=bool(autocast), kind=kind)
        torch.manual_seed(0)
        assume(is_well_posed(p))
        note(repr(p))
        lowered.extend(check_program(p, route) or ())

    holds()
    assert lowered


@pytest.mark.parametrize(
    ("kind", "route", "seeds"),
    [
        ("updates", "inductor", (8,)),  # only Inductor's views hide an update from autograd
        (None, "references", (1673, 2218, 6251)),
        ("readers", "references", (10, 13, 22)),
        ("scales", "references", (1, 8, 22, 31)),
        ("grad_modes", "references", (0, 7, 22)),
        ("modulation", "kernels", (0, 1, 2)),
        ("transposed", "kernels", (0, 1)),
        ("attention", "references", (553,)),
        ("adapters", "kernels", (0, 1, 2)),
        ("streams", "kernels", (0, 1)),
    ],
)
def test_each_kind(kind, route, seeds):
    """These seeds have shown faults."""
    programs = [generate(random.Random(program_seed), kind=kind) for program_seed in seeds]
    assert all(map(is_well_posed, programs))
    results = [check_program(p, route) for p in programs]
    assert any(sites is None or sites for sites in results), "nothing was lowered"


@pytest.mark.parametrize(
    ("rival", "is_fault"),
    [
        (lambda x: x * 7 * 3 * 5, False),
        (lambda x: x * 3 * 5 * 7 * (1 + 2**-7), True),
        (lambda x: x * 3 * 5 * 7 * 11 * 13 * 17 / 11 / 13 / 17, True),
        (lambda x: (x * 3 * 5 * 7).masked_fill(x > 3.5, compare.INF), True),
    ],
    ids=["another order", "a bias of one ulp", "more roundings", "a rare overflow"],
)
def test_many_draws_tell_a_fault_from_rounding(rival, is_fault):
    def drawn(draw):
        p = Program(random.Random(0), draw=draw)
        p.lines, p.outputs = [f"y = {p.input(4, 64, dtype=compare.BF16, plain=True)} * 3 * 5 * 7"], ["y"]
        return p

    verdict = many_draws.judge(drawn, rival, gradients=False)
    assert verdict.draws == many_draws.DRAWS and verdict.is_fault == is_fault, verdict


@pytest.mark.parametrize(("program_seed", "cause"), [(5477, "exp overflows"), (6988, "sign of NaN")])
def test_a_sweep_settles_other_nans(program_seed, cause):
    from tests.generated import sweep_programs

    found = sweep_programs.outcome(program_seed, "references")
    assert cause in found or found == sweep_programs.PASSED  # the sign depends on the CPU


def test_a_sweep_goes_on_after_a_failure_and_counts_its_kind(capsys):
    from tests.generated import sweep_programs  # which imports this module

    failures = [AssertionError("not found: linear"), ["a site"], AssertionError("too many: linear"), ["a site"]]
    with mock.patch.object(sweep_programs, "check_program", side_effect=failures):
        assert sweep_programs.main(["references", "30:36:2", "40"]) == 1
    out = capsys.readouterr().out
    assert "FAILED 30: not found" in out and "def program(" in out and "seed 34: wrong match" in out
    assert [line.strip() for line in out.splitlines()[-3:]] == ["2 passed", "1 spelling missed", "1 wrong match"]
