"""Run the generated programs of a range of seeds to the end, and count the failures by kind.

    python tests/sweep_programs.py inductor 0:300
    python tests/sweep_programs.py inductor 4:300:9 > 4.log    # one of nine processes
    python tests/sweep_programs.py definitions 17 203          # these seeds

Every program ends in a line `seed N: outcome`. So this counts the logs of several processes, even of killed ones:

    grep -h ^seed *.log | cut -d: -f2 | sort | uniq -c
"""

import argparse
import gc
import random
import signal
import sys
import traceback
from collections import Counter
from unittest import mock

import conftest  # noqa: F401  # the tests' settings, before anything imports Triton

# isort: split
import torch

import compare
from program_generator import generate
from test_generated import ROUTES, check_program, check_values, compile_program, gradients, is_well_posed

PASSED, SKIPPED = "passed", "skipped as ill-posed"
FLOAT32_ERROR = 1e-4
KINDS = {  # by a part of the message
    "not found:": "spelling missed",
    "too many:": "wrong match",
    "launches:": "wrong launches",
    "values are off": "past the rule",
    " codes": "past the rule in quantised codes",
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


def error_in_float32(p, route):
    """The worst, as a share of its tensor's largest value. Rounding shrinks with the dtype; a fault does not."""
    wide = p.in_float32(cloned=False)
    p = wide if is_well_posed(wide) and wide.training == p.training else p.in_float32(cloned=True)
    args, grad = list(p.inputs.values()), gradients(p)
    got = compare._run(compile_program(p, route), args, grad)
    exact = compare._run(p.function(), args, grad, got.upstream, wide=True)
    pairs = [(got.values[name], want) for name, want in exact.values.items() if want.dtype == compare.F64]
    errors = [
        (have - want).nan_to_num(0, 0, 0).abs().max() / want.nan_to_num(0, 0, 0).abs().max() for have, want in pairs
    ]
    return float(torch.stack(errors).nan_to_num(0).max())


def outcome(seed, route, autocast):
    p = generate(random.Random(seed), autocast)
    torch.manual_seed(0)
    if not is_well_posed(p):
        return SKIPPED
    try:
        check_program(p, route)
    except AssertionError as error:
        kind = next((kind for words, kind in KINDS.items() if words in str(error)), None)
        print(f"FAILED {seed}: {error if kind else traceback.format_exc(-6)}{p!r}")
    except Exception:
        kind = "crash"
        print(f"FAILED {seed}: {traceback.format_exc(-6)}{p!r}")
    else:
        return PASSED
    if kind and kind.startswith("past the rule"):
        print(f"# in float32 the error is {(error := error_in_float32(p, route)):.1e} of the largest value")
        kind += ", and wrong in float32" * (error > FLOAT32_ERROR)
    is_ours = kind in ("spelling missed", "wrong match", "wrong launches")
    return (kind or "other assertion") + ", and stock Inductor fails too" * (not is_ours and inductor_fails(p))


def seeds(text):
    return range(*map(int, text.split(":"))) if ":" in text else [int(text)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("seeds", type=seeds, nargs="+", help="a seed, start:stop or start:stop:step")
    parser.add_argument("--autocast", action="store_true", help="write each program inside torch.autocast")
    options, counts = parser.parse_args(argv), Counter()
    try:
        for seed in (seed for some in options.seeds for seed in some):
            found = outcome(seed, options.route, options.autocast)
            counts[found] += 1
            print(f"seed {seed}: {found}")
            if compare.DEVICE == "cuda":
                torch.cuda.synchronize()  # ends the run after a stray access, which would fail every later program
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"{counts.total()} programs on the {options.route} route, on {compare.DEVICE}:")
        print(*(f"{count:7} {kind}" for kind, count in counts.most_common()), sep="\n")
    return int(not counts.keys() <= {PASSED, SKIPPED})


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()  # or each full collection walks all of torch
    sys.exit(main())
