"""Show what vendorfuse would do to a model. Needs no GPU and no weights."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from vendorfuse.benchmark import models
from vendorfuse.benchmark.errors import UsageError, as_usage_error, explain_out_of_memory, unwrapped
from vendorfuse.cli import arguments
from vendorfuse.compiler.explain import dry_run
from vendorfuse.compiler.options import Options, parse, pattern_name
from vendorfuse.compiler.report import text as report_text
from vendorfuse.compiler.report.dump import CannotWrite, Folder
from vendorfuse.compiler.report.model import Report, Site
from vendorfuse.lowering import targets
from vendorfuse.torch_compat.tensors import needs_data, without_data

DEFAULT_TARGET = "sm90"  # where there is no GPU to ask


@dataclass(frozen=True)
class Expectation:
    patterns: frozenset[str]  # a site counts if it has them all
    count: int
    text: str

    @classmethod
    def parse(cls, text: str) -> list["Expectation"]:
        expectations = []
        for item in map(str.strip, text.split(",")):
            names, _, count = item.rpartition("=")
            if not count.strip().isdecimal():
                raise argparse.ArgumentTypeError(f"{item!r} is not PATTERN=COUNT")
            try:
                wanted = frozenset(map(pattern_name, names.split("+") if names else ()))
            except ValueError as error:
                raise argparse.ArgumentTypeError(str(error)) from None
            expectations.append(cls(wanted, int(count), item))
        return expectations

    def among(self, sites: list[Site]) -> int:
        """A site that has the pattern twice counts twice, so the number is the model's own however it is fused."""
        return sum(min(map(site.patterns.count, self.patterns), default=1) for site in sites)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    parser.add_argument("--target", help=f"default: VENDORFUSE_TARGET, this machine's GPU, or else {DEFAULT_TARGET}")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else")
    parser.add_argument(
        "--out", type=arguments.path, metavar="DIR", help="write code, diffs, DOT, kernels and a page here"
    )
    for flag, what in (("--expect", "found"), ("--expect-lowered", "lowered")):
        parser.add_argument(
            flag, type=Expectation.parse, action="extend", default=[], metavar="PATTERN=COUNT",
            help=f"exit with 1 unless the pattern is {what} so many times; may be repeated",
        )  # fmt: skip


def run(args: argparse.Namespace) -> int:
    options = _options(args.target)
    title = f"{args.model} on {options.target}"
    try:
        folder = Folder(args.out) if args.out else None
        with explain_out_of_memory(args.model), contextlib.redirect_stdout(sys.stderr):  # the model may print
            report = _trace(arguments.request(args), options, folder)
        if folder:
            folder.summarise(report, title)
            print(f"Wrote {folder.path / 'index.html'}", file=sys.stderr)
    except CannotWrite as error:
        raise UsageError(error) from error

    if args.json:
        print(json.dumps(report.to_dict(), indent=1))
    else:
        print(title, report_text.text(report.to_dict(), detailed=True), sep="\n")

    unmet = list(_unmet(report, args.expect, args.expect_lowered))
    for line in unmet:
        print(f"vendorfuse: {line}", file=sys.stderr)
    return 1 if unmet else 0


def _options(target: str | None) -> Options:
    try:
        if target is not None:
            targets.named(target)
        elif not (target := parse(None).target):
            device = torch.accelerator.current_accelerator(check_available=True)
            own = targets.detect(device or torch.device("cpu"))
            target = own.name if own.device_type else DEFAULT_TARGET
        return parse({"vendorfuse.target": target})
    except ValueError as error:
        raise UsageError(error) from None


def _trace(request: models.Request, options: Options, folder: Folder | None) -> Report:
    if request.phase == "generate" and not models.names_a_function(request.model):  # it compiles only the decode step
        _, _, capacity = request.cache_sizes()
        request = replace(request, phase="decode", capacity=capacity, tokens=None)
    has_data = request.weights or models.names_a_function(request.model)
    try:
        with contextlib.nullcontext() if has_data else without_data():
            workload = models.load(request, torch.device("cpu"))
            with workload.modes(), as_usage_error(f"cannot trace {request.model}"):
                return dry_run(workload.model, workload.args, workload.kwargs, options, request.dynamic, folder)
    except UsageError as error:
        if error.__cause__ and isinstance(cause := unwrapped(error.__cause__), CannotWrite):
            raise UsageError(cause) from cause
        if error.__cause__ and needs_data(error.__cause__):
            raise UsageError(f"{request.model} reads its tensors' values as it runs; add --weights random") from None
        raise


def _unmet(report: Report, found: list[Expectation], lowered: list[Expectation]) -> Iterator[str]:
    for expectations, sites, what in (
        (found, report.sites, "found"),
        (lowered, [site for site in report.sites if site.kernel], "lowered"),
    ):
        for expected in expectations:
            if expected.among(sites) != expected.count:
                yield f"expected {expected.text} {what}, but {expected.among(sites)} were"
