"""Time our operators beside eager, Inductor, Liger and FlagGems, and the bandwidth ceiling.

Worker processes compile in parallel, wait for each other, then take the card one at a time.
"""

import argparse
import contextlib
import gc
import importlib.metadata
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

import vendorfuse
from bench import gpu_lock, timing
from bench.operators import tables
from bench.operators.cases import OPERATORS, Call, Case, LinearCase, Shape, parse_shapes, select
from bench.operators.contenders import ceilings, contenders, step
from bench.operators.linears import LINEARS

SCHEMA_VERSION = 1
# On the relative error's norm, by the result's bytes: catches a wrong result, while the tests hold a stricter rule.
TOLERANCES = {1: 1e-1, 2: 2e-2, 4: 2e-2}


def _is_near(got: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((got.float() - expected.float()).norm() <= TOLERANCES[got.itemsize] * expected.float().norm())


def _prepare(case: Case, max_autotune: bool, lock: Any) -> tuple[dict[str, Call], dict[str, str]]:
    """Compile and check each contender. Returns those that work, and notes on the others."""
    with lock:
        ((args, grads),) = case.input_sets(1)
        wide = [arg.detach().float().requires_grad_(arg.requires_grad) for arg in args]
        expected = step(case.fn, wide, [grad.float() for grad in grads])
        torch.cuda.synchronize()
    calls, notes = contenders(case, max_autotune), {}
    with vendorfuse.record() as report:
        for name, call in list(calls.items()):
            try:
                got = call([arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args], grads)
                with lock:
                    if not all(_is_near(a, b) for a, b in zip(got, expected, strict=True)):
                        raise ArithmeticError("wrong result")
            except Exception as error:
                if name == "vendorfuse":
                    raise
                notes[name] = f"{type(error).__name__}: {error}"[:200]
                del calls[name]
    assert report.sites
    if reasons := [site.reason for site in report.sites if site.reason]:
        notes["vendorfuse"] = f"left to Inductor: {reasons[0]}"
    elif isinstance(case, LinearCase) and not any("linear" in site.patterns for site in report.sites):
        notes["vendorfuse"] = "the GEMM is left to the BLAS"
    for call in ceilings(case):
        call(args, grads)
    return calls, notes


def _measure(case: Case, calls: dict[str, Call], notes: dict[str, str]) -> dict[str, Any]:
    input_sets = case.input_sets(timing.input_set_count(case.bytes_moved))
    moves = {f"ceiling {i}": call for i, call in enumerate(ceilings(case))}
    times = timing.time_us(calls | moves, input_sets)
    times["ceiling"] = min(times.pop(name) for name in moves)
    gc.collect()  # garbage freed during a call would hide part of its peak
    return {
        "operator": case.operator,
        "pass": "forward+backward" if case.train else "forward",
        "shape": list(case.shape),
        "bytes": case.bytes_moved,
        "time_us": {name: round(time, 3) for name, time in times.items()},
        "peak_bytes": {name: timing.peak_bytes(call, input_sets[0]) for name, call in calls.items()},
        "notes": notes,
    }


def _work(cases: list[Case], waiting: Any, max_autotune: bool, lock: Any, all_compiled: Any, rows: Any) -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    gpu_lock.lock_autotuning(lock)
    prepared = {}
    for index in iter(waiting.get, None):
        with _reporting_failure(cases[index]):
            prepared[index] = _prepare(cases[index], max_autotune, lock)
            torch.cuda.empty_cache()
    gc.collect()
    gc.freeze()  # or every later collection would walk the compilers' heaps, with the card held
    all_compiled.wait()
    for index, ready in prepared.items():
        with lock, _reporting_failure(cases[index]):
            rows[index] = _measure(cases[index], *ready)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


@contextlib.contextmanager
def _reporting_failure(case: Case) -> Iterator[None]:
    """A case that fails costs only its own row. The run then ends with an error."""
    try:
        yield
    except Exception:
        print(f"{case} failed:\n{traceback.format_exc()}", file=sys.stderr)


def run(cases: list[Case], max_autotune: bool, jobs: int) -> Iterator[list[dict[str, Any]]]:
    """The rows measured so far, in order, every second until all are done."""
    jobs = min(jobs, len(cases))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        rows, waiting, all_compiled = manager.dict(), manager.Queue(), manager.Barrier(jobs)
        slowest_first = sorted(range(len(cases)), key=lambda i: (cases[i].operator not in LINEARS, not cases[i].train))
        for index in (*slowest_first, *[None] * jobs):
            waiting.put(index)
        shared = cases, waiting, max_autotune, manager.RLock(), all_compiled, rows
        running = {pool.submit(_work, *shared) for _ in range(jobs)}
        while running:
            done, running = wait(running, timeout=1)
            for error in filter(None, (future.exception() for future in done)):
                all_compiled.abort()
                raise error
            yield [row for _, row in sorted(rows.items())]


def _versions() -> dict[str, str]:
    installed = {
        str(package.metadata["Name"]).replace("_", "-"): package.version
        for package in importlib.metadata.distributions()
    }
    return {name: installed[name] for name in ("torch", "triton", "liger-kernel", "flag-gems") if name in installed}


def _shapes(text: str) -> list[Shape]:
    try:
        shapes = parse_shapes(text)
    except ValueError:
        shapes = []
    if not shapes or min(map(min, shapes)) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 64x4096,8x1024")
    return shapes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.operators", description=__doc__)
    names = [*OPERATORS, *LINEARS]
    parser.add_argument("--operators", nargs="+", choices=[*names, "vector_norm"], default=names)
    parser.add_argument("--shapes", type=_shapes, help="such as ROWSxWIDTH, comma-separated; each operator has its own")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--no-max-autotune", action="store_true", help="skip the slowest compiles")
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 1) - 1, 1), help="compiling processes")
    parser.add_argument("--json", type=Path, help="write the results here too")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "bench.operators needs a GPU, and torch sees none\n")

    cases = select(args.operators, args.shapes, getattr(torch, args.dtype))
    if not cases:
        parser.error("none of the shapes has as many dims as these operators take")
    results = {
        "schema_version": SCHEMA_VERSION,
        "card": torch.cuda.get_device_name(),
        "versions": _versions(),
        "dtype": args.dtype,
        "rows": [],
    }
    print(f"Compiling {len(cases)} cases", file=sys.stderr)
    for rows in run(cases, not args.no_max_autotune, args.jobs):
        if rows != results["rows"]:
            results["rows"] = rows
            print(f"Timed {len(rows)} of {len(cases)}", file=sys.stderr)
            if args.json:  # as they come, so that an interrupted run keeps them
                args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(tables.render(results))
    if failed := len(cases) - len(results["rows"]):
        sys.exit(f"{failed} of {len(cases)} cases failed")
