"""Run the generated programs of a range of seeds to the end, and count the failures by kind.

    python -m tests.generated.sweep_programs inductor 0:300
    python -m tests.generated.sweep_programs references 0:10000 --jobs 16
    python -m tests.generated.sweep_programs references 17 203          # these seeds
    python -m tests.generated.sweep_programs kernels 0:500 --kind scales

A program that misses the accuracy rule is run on many fresh draws, which tell a fault from rounding: `many_draws.py`.
One with other NaNs than eager's is a fault, unless `cause_of_other_nans` shows that they are not ours.

Every program ends in a line `seed N: outcome`. So this counts several logs, even of runs that were killed:

    grep -h ^seed *.log | cut -d: -f2 | sort | uniq -c
"""

import argparse
import contextlib
import functools
import gc
import io
import multiprocessing
import random
import signal
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import tests.conftest  # noqa: F401  # the tests' settings, before anything imports Triton

# isort: split
import torch
import torch._inductor.config

from tests.generated import many_draws, program_generator
from tests.generated.test_generated import ROUTES, check_program, check_values, compile_program, is_well_posed
from tests.support import compare

PASSED, UNFUSED, SKIPPED = "passed", "passed with nothing lowered", "skipped as ill-posed"
REFUSED, ROUNDING = "refused by autograd", "past the rule by rounding"
NAN_SIGN, EXP_OVERFLOW = "another sign of NaN in fp8", "the true gradient where eager's exp overflows"
ONEDNN = "passed without oneDNN, which makes NaN of an infinity"
SETTLED = {PASSED, UNFUSED, SKIPPED, REFUSED, ROUNDING, NAN_SIGN, EXP_OVERFLOW, ONEDNN}
FLOAT32_ERROR = 1e-4
FAILURES = {  # by a part of the message
    "not found:": "spelling missed",
    "too many:": "wrong match",
    "launches:": "wrong launches",
    "values are off": "past the rule",
    " codes": "past the rule in codes",
    "differs from eager in": "other NaNs or infinities",
    "strides are": "other strides",
    "share memory": "other aliasing",
}


def inductor_fails(p):
    torch.compiler.reset()
    with mock.patch.object(compare, "BACKEND", "inductor"):  # it is no excuse for itself
        try:
            check_values(p, torch.compile(p.function(), fullgraph=True, dynamic=p.dynamic))
        except Exception:
            return True
    return False


def cause_of_other_nans(p, route, failure):
    """A cause outside our ops, if the program meets the whole rule once that alone is taken away."""

    def passes(reference):
        try:
            return check_values(reference, compile_program(p, route))
        except AssertionError:
            return False

    if failure == "past the rule in codes":
        return NAN_SIGN if passes(p.with_one_nan_code()) else None
    if p.with_sigmoids().lines != p.lines and passes(p.with_sigmoids()):
        return EXP_OVERFLOW
    with torch.backends.mkldnn.flags(enabled=False):
        return ONEDNN if passes(p) else None


def is_wrong_in_float32(p, route):
    """Rounding shrinks with the dtype. A fault that only these very values show does not."""
    wide = p.in_float32(cloned=False)
    p = wide if is_well_posed(wide) and wide.training == p.training else p.in_float32(cloned=True)
    args = list(p.inputs.values())
    eager = compare._run(p.reference(), args, p.gradients)
    exact = compare._run(p.reference(), args, p.gradients, eager.upstream, wide=True)
    # Without its cast, an updated output may be the very tensor that the backward needs.
    got = compare._run(p.called(p.saving_copies(compile_program(p, route))), args, p.gradients, eager.upstream)
    ours, eagers = worst_error(got, exact), worst_error(eager, exact)
    print(f"# in float32 the error is {ours:.1e} of the largest value, and eager's {eagers:.1e}")
    return ours > max(FLOAT32_ERROR, 10 * eagers)


def worst_error(got, exact):
    """As a share of its tensor's largest value."""
    pairs = [(got.values[name], want) for name, want in exact.values.items() if want.dtype == compare.F64]
    errors = [
        (have - want).nan_to_num(0, 0, 0).abs().max() / want.nan_to_num(0, 0, 0).abs().max() for have, want in pairs
    ]
    return float(torch.stack(errors).nan_to_num(0).max())


def outcome(seed, route, autocast=False, kind=None):
    def drawn(draw):
        return program_generator.generate(random.Random(seed), autocast, kind, draw)

    p = drawn(0)
    torch.manual_seed(0)
    if not is_well_posed(p):
        return SKIPPED
    try:
        lowered = check_program(p, route)
    except AssertionError as error:
        failure = next((failure for words, failure in FAILURES.items() if words in str(error)), None)
        if any(frame.name == "stock" for frame in traceback.extract_tb(error.__traceback__)):
            failure = "past the rule"  # stock Inductor failed when it was asked for its allowance
        print(f"FAILED {seed}: {error if failure else traceback.format_exc(-6)}{p!r}")
    except Exception:
        failure = "crash"
        print(f"FAILED {seed}: {traceback.format_exc(-6)}{p!r}")
    else:
        return REFUSED if lowered is None else PASSED if lowered else UNFUSED
    may_be_nans = failure in ("past the rule in codes", "other NaNs or infinities")
    if may_be_nans and (cause := cause_of_other_nans(p, route, failure)):
        return cause
    if failure in ("past the rule", "past the rule in codes"):
        verdict = many_draws.judge(drawn, compile_program(p, route), p.gradients)
        print(f"# {verdict}")
        if verdict.is_fault:
            failure = "worse than eager over many draws"
        elif is_wrong_in_float32(p, route):
            failure = "wrong in float32"
        else:
            return ROUNDING
    is_ours = failure in ("spelling missed", "wrong match", "wrong launches")
    return (failure or "other assertion") + ", and stock Inductor fails too" * (not is_ours and inductor_fails(p))


def logged_outcome(seed, **settings):
    """With what it prints, so that the programs of several processes do not interleave."""
    with contextlib.redirect_stdout(io.StringIO()) as log:
        found = outcome(seed, **settings)
    if compare.DEVICE == "cuda":
        torch.cuda.synchronize()  # after an illegal access nothing else could run, so that ends the sweep
    return found, log.getvalue()


def start_worker():
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    gc.freeze()


@contextlib.contextmanager
def mapping(jobs):
    if jobs == 1:
        yield map
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), start_worker)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def seeds(text):
    return range(*map(int, text.split(":"))) if ":" in text else [int(text)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("seeds", type=seeds, nargs="+", help="a seed, start:stop or start:stop:step")
    parser.add_argument("--autocast", action="store_true", help="write each program inside torch.autocast")
    parser.add_argument("--kind", choices=program_generator.KINDS, help="write programs of this kind")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes share the seeds")
    options, counts = parser.parse_args(argv), Counter()
    run = functools.partial(logged_outcome, route=options.route, autocast=options.autocast, kind=options.kind)
    all_seeds = [seed for some in options.seeds for seed in some]
    try:
        with mapping(options.jobs) as mapped:
            for seed, (found, log) in zip(all_seeds, mapped(run, all_seeds), strict=True):
                counts[found] += 1
                print(f"{log}seed {seed}: {found}")
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"{counts.total()} programs on the {options.route} route, on {compare.DEVICE}:")
        print(*(f"{count:7} {found}" for found, count in counts.most_common()), sep="\n")
    return int(not counts.keys() <= SETTLED)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()  # or each full collection walks all of torch
    sys.exit(main())
