"""Time a model under eager, Inductor and vendorfuse, and check their results."""

import argparse
import contextlib
import json
import sys
import time

from vendorfuse.cli import models
from vendorfuse.cli.errors import UsageError, fitting
from vendorfuse.cli.measuring import render
from vendorfuse.cli.measuring.trial import Method, Trial, default_device, environment
from vendorfuse.compiler.options import parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    Method.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and nothing else")


def run(args: argparse.Namespace) -> int:
    try:
        parse(None)  # a bad variable should not cost a model's build
    except ValueError as error:
        raise UsageError(error) from None
    method, device, start = Method.requested(args), default_device(), time.monotonic()

    def progress(doing: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {doing}", file=sys.stderr, flush=True)

    if device.type == "cpu":
        progress("there is no GPU, so no kernel of ours will be timed")
    with fitting(args.model), contextlib.redirect_stdout(sys.stderr):  # the model may print
        trial = Trial(models.requested(args), method, device, progress)
        trial.try_eagerly()
        trial.compile()
        results = environment(device) | trial.measure()

    if args.json:
        print(json.dumps(results, indent=1))
        print(*render.faults(results), sep="\n", file=sys.stderr)
    else:
        print(render.machine(results), render.text(results), sep="\n")
    return 0 if results["correct"] else 1
