"""Time a model under eager, Inductor and vendorfuse, and check their results."""

import argparse
import contextlib
import json
import sys
import time

from vendorfuse.benchmark import render
from vendorfuse.benchmark.errors import UsageError, explain_out_of_memory
from vendorfuse.benchmark.trial import Trial, default_device, environment
from vendorfuse.cli import arguments
from vendorfuse.compiler.options import parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_method_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and nothing else")


def run(args: argparse.Namespace) -> int:
    try:
        parse(None)  # a bad variable should not cost a model's build
    except ValueError as error:
        raise UsageError(error) from None
    method, device, start = arguments.method(args), default_device(), time.monotonic()

    def progress(doing: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {doing}", file=sys.stderr, flush=True)

    if device.type == "cpu":
        progress("there is no GPU, so no kernel of ours will be timed")
    with explain_out_of_memory(args.model), contextlib.redirect_stdout(sys.stderr):  # the model may print
        trial = Trial(arguments.request(args), method, device, progress)
        trial.run_eagerly()
        trial.compile()
        results = environment(device) | trial.measure()

    if args.json:
        print(json.dumps(results, indent=1))
        print(*render.faults(results), sep="\n", file=sys.stderr)
    else:
        print(render.machine(results), render.text(results), sep="\n")
    return 0 if results["correct"] else 1
