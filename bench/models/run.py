"""Time whole models under eager, Inductor and vendorfuse.

Finished rows are kept in the JSON file as they come, and the others' compiles in a folder beside it.
The same command again does only the rest.
"""

import argparse
import dataclasses
import json
import math
import os
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch

from bench.models import caches, extended, rows, suite, tables, workers
from vendorfuse.benchmark.contenders import check_installed, compilers
from vendorfuse.benchmark.errors import UsageError, as_usage_error
from vendorfuse.benchmark.models import Request
from vendorfuse.benchmark.models.workload import PHASES
from vendorfuse.benchmark.trial import Method, default_device, environment
from vendorfuse.cli import arguments

Failures = dict[str, workers.Failure]  # of one row, by compiler


class Results:
    """`rows`, `skipped` and `failed` are by the row's name. Only the failed are tried again."""

    def __init__(self, path: Path, conditions: dict[str, Any]) -> None:
        self.path, self.caches = path, f"{path.absolute()}.caches"
        conditions = json.loads(json.dumps(conditions))
        self.data = conditions | {"rows": {}, "skipped": {}, "failed": {}}
        if path.exists():
            self.data = tables.read(path)
            changed = [key for key in conditions if self.data.get(key) != conditions[key]]
            if changed:
                key = changed[0]
                raise UsageError(
                    f"{path} was measured with {key} {self.data.get(key)}, not {conditions[key]}; name another file"
                )
        caches.claim(self.caches, emptied=not path.exists())  # or they may be of other conditions
        self._save()

    def is_settled(self, job: suite.Job) -> bool:
        return job.name in self.data["rows"] or job.name in self.data["skipped"]

    def add(self, kind: str, job: suite.Job, outcome: Any) -> None:
        self.data["failed"].pop(job.name, None)
        self.data[kind][job.name] = outcome
        self._save()
        caches.remove(self.caches, job)
        print(f"{job.name}: {tables.in_brief(outcome) if kind == 'rows' else outcome}", file=sys.stderr)

    def _save(self) -> None:
        """Whole or not at all, wherever the suite is interrupted."""
        draft = self.path.with_name(self.path.name + ".tmp")
        with as_usage_error(f"cannot write {self.path}"):
            draft.write_text(json.dumps(self.data, indent=1) + "\n")
            draft.replace(self.path)


def measure(jobs: Sequence[suite.Job], method: Method, results: Results, max_workers: int, memory: float) -> None:
    for job in jobs:
        if job.measuring_bytes > memory and not results.is_settled(job):
            results.add(
                "skipped", job, f"does not fit: with its reference it needs about {job.measuring_bytes / 1e9:.0f} GB"
            )
    jobs = [job for job in jobs if not results.is_settled(job)]
    folder = results.caches
    failures: dict[str, Failures] = {job.name: {} for job in jobs}
    for job, name, failure in workers.precompile(jobs, method, folder, max_workers, memory):
        failures[job.name][name] = failure
    waves = suite.waves([_without_failed_columns(job, failures[job.name]) for job in jobs], max_workers, memory)
    for number, wave in enumerate(waves, 1):
        print(f"Wave {number} of {len(waves)}: {', '.join(job.name for job in wave)}", file=sys.stderr)
        for job, outcome in workers.run(wave, method, folder):
            if not isinstance(outcome, workers.Failure):
                row = _with_compiles(outcome, job, folder, failures[job.name])
                results.add("rows", job, row | {"compiled_beside": len(wave) - 1, "group": job.group})
            elif not outcome.out_of_memory:
                results.add("failed", job, outcome.reason)
            elif len(wave) == 1:
                results.add("skipped", job, "does not fit: it ran out of memory alone on the card")
            else:
                waves.append([job])
    caches.remove_if_unused(folder)


def _without_failed_columns(job: suite.Job, failures: Failures) -> suite.Job:
    """A fault on the device would take the whole row with it. What only lacked memory is tried again."""
    failed = [name for name, failure in failures.items() if not failure.out_of_memory]
    return dataclasses.replace(job, also=tuple(name for name in job.also if name not in failed))


def _with_compiles(row: dict[str, Any], job: suite.Job, folder: str, failures: Failures) -> dict[str, Any]:
    """The cold compiles ran beforehand, so the row's own are warm."""
    for name in row["contenders"].keys() & compilers(job.also):
        found = row["contenders"][name]
        warm = found["compile_s"] if caches.is_filled(folder, job, name) else None
        found |= {"compile_s": caches.cold_time(folder, job, name), "warm_compile_s": warm}
    reasons = {name: failure.reason for name, failure in failures.items() if name not in row["contenders"]}
    row["notes"] += [why if why.startswith(name) else f"{name} is left out: {why}" for name, why in reasons.items()]
    return row


def _jobs(args: argparse.Namespace, settings: Request, also: tuple[str, ...]) -> list[suite.Job]:
    models, phases = list(dict.fromkeys(args.models or ())), list(dict.fromkeys(args.phases or suite.PHASES))
    if args.extended:
        jobs = list(extended.jobs(models or extended.MODELS, phases, settings))
    else:
        jobs = list(suite.jobs(models, phases, settings) if models else rows.jobs(args.phases or PHASES, settings))
    if not jobs:
        raise UsageError("none of these models has any of these phases")
    jobs = _named(jobs, args.rows, "--rows")
    named = _named(jobs, args.also_on, "--also-on") if also else []
    jobs = [dataclasses.replace(job, also=also) if job in named else job for job in jobs]
    check_installed(tuple(name for job in jobs for name in job.also))
    return jobs


def _named(jobs: list[suite.Job], patterns: Sequence[str], flag: str) -> list[suite.Job]:
    named = [job for job in jobs if any(fnmatch(job.name, pattern) for pattern in patterns)]
    if not named:
        raise UsageError(f"{flag} names none of the rows: {', '.join(job.name for job in jobs)}")
    return named


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("models.json"), help="default: %(default)s")
    parser.add_argument("--models", nargs="+", help="in place of the suite's: built-in names, Hub ids or folders")
    parser.add_argument(
        "--extended", "--corners", action="store_true", help="other sizes, settings and baselines, at cut depth"
    )
    parser.add_argument("--phases", nargs="+", choices=PHASES)
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="ROW", help="only these: '*/train/*/autocast'")
    parser.add_argument("--layers", type=arguments.positive, help="cut each model to this depth")
    parser.add_argument("--batch", type=arguments.positive, help="in place of each row's own")
    parser.add_argument("--seq", type=arguments.positive, help="in place of each text row's own")
    parser.add_argument("--dtype", choices=arguments.DTYPES, default="bfloat16")
    parser.add_argument("--autocast", action="store_true", help="keep the weights in float32, and autocast to --dtype")
    parser.add_argument("--dynamic", action="store_true", help="compile for any sizes")
    parser.add_argument(
        "--jobs", type=arguments.positive, default=max((os.cpu_count() or 1) - 1, 1), help="compiling processes"
    )
    arguments.add_method_arguments(parser)
    parser.add_argument(
        "--also-on", nargs="+", default=["*"], metavar="ROW", help="only these get the extra columns: '*/decode/1'"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the rows already fill the cores
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or an import would start CUDA before the workers fork
    device = default_device()
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
    args.layers = args.layers or (extended.LAYERS if args.extended else None)
    sizes = {name: getattr(args, name) for name in ("batch", "seq", "dtype", "layers", "dynamic", "autocast")}
    try:
        method = arguments.method(args)
        if device.type == "cpu" and not args.models:
            raise UsageError("the suite needs a GPU, and torch sees none; --models names those to run on the CPU")
        jobs = _jobs(args, Request("", **sizes), method.also)
        ours = {name: value for name, value in sorted(os.environ.items()) if name.startswith("VENDORFUSE_")}
        results = Results(args.json, environment(device) | sizes | dataclasses.asdict(method) | {"variables": ours})
        measure(jobs, method, results, args.jobs, memory)
    except UsageError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"Interrupted. {args.json} has the finished rows, and the same command resumes.\n")
    print(tables.render(results.data))
    return int(bool(results.data["failed"]) or not all(row["correct"] for row in results.data["rows"].values()))
