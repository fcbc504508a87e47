"""Run every kernel against its reference on this machine's device, and time it against Inductor and eager.

Without a device the kernels run under Triton's interpreter. Exits with 1 if a result is wrong.
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.compiler.options import parse
from vendorfuse.lowering import targets
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.op import Implementation, call, op_of
from vendorfuse.lowering.ops import examples
from vendorfuse.lowering.runtime import availability, fallback, self_check
from vendorfuse.lowering.samples import Example, Sample
from vendorfuse.lowering.targets.base import Target
from vendorfuse.lowering.tuning import autotune, chain, timer
from vendorfuse.lowering.tuning.result import Timing

INTERPRETED_TARGET = "sm90"  # without a device or a name
ELEMENTS = 2**22  # of a timed call: enough for every target's programs to loop, and quick for the reference on the CPU
RAGGED = (37, 96)  # rows and width: several rows in a tile, and masks along both axes
WIDE = (3, 20032)  # more than any target holds whole


@dataclass(frozen=True)
class Result:
    pattern: str
    shape: tuple[int, int]
    dtype: str
    fault: str | None
    us: float | None = None  # of the forward and the backward, with the host's share
    eager_us: float | None = None
    device_us: float | None = None  # likewise, but by the device's clock and from a cold cache
    inductor_us: float | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help=f"default: VENDORFUSE_TARGET, this machine's device, or {INTERPRETED_TARGET}")
    parser.add_argument("--only", metavar="TEXT", default="", help="the patterns whose names contain this")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    device = _device()
    target = _target(args.target, device)
    chosen = [example for example in examples(target) if _folded(args.only) in _folded(example.name)]
    if not chosen:
        names = ", ".join(example.name for example in examples(target))
        raise UsageError(f"no pattern's name contains {args.only!r}; the names: {names}")
    if device.type == "cpu" and not availability.interpreting() and not availability.triton_problem():
        return _under_the_interpreter(args)
    if reason := availability.why_not_runnable(target, device):
        raise UsageError(reason)

    about = _about(device, target)
    if not args.json:
        print(tabulate(about.items(), tablefmt="plain", disable_numparse=True), end="\n\n", flush=True)
    results = [result for example in chosen for result in _check(example, target, device)]
    wrong = sum(result.fault is not None for result in results)
    if args.json:
        print(json.dumps(about | {"ok": not wrong, "results": list(map(dataclasses.asdict, results))}, indent=2))
    else:
        print(_table(results), f"{len(results) - wrong} of {len(results)} right", sep="\n\n")
    return 1 if wrong else 0


def _folded(name: str) -> str:
    """Whatever the case and the spaces between words. A minus sign stays, as it tells two norms apart."""
    return re.sub(r"[_\s]|-(?!\d|inf)", "", name.lower())


def _device() -> torch.device:
    """The accelerator, unless the user asks for the interpreter. Apple's has no Triton."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type == "mps" or availability.interpreting():
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _target(name: str | None, device: torch.device) -> Target:
    try:
        name = parse({"vendorfuse.target": name or None}).target
        target = targets.choose(name or (INTERPRETED_TARGET if device.type == "cpu" else ""), device)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not target.device_type:
        raise UsageError(f"the {target.name} target has no kernels to check")
    return target


def _under_the_interpreter(args: argparse.Namespace) -> int:
    """In another process, because Triton reads the variable when it is imported."""
    command = [sys.executable, "-m", "vendorfuse", "check", f"--target={args.target or ''}", f"--only={args.only}"]
    command += [f"--{flag}" for flag in ("json", "traceback") if getattr(args, flag)]
    return subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}).returncode


def _about(device: torch.device, target: Target) -> dict[str, str]:
    import triton

    if device.type == "cpu":
        name, mode = "none", "Triton's interpreter on the CPU: it checks the logic, and no vendor's compiler or speed"
    else:
        name, mode = torch.get_device_module(device).get_device_name(device), "compiled"
    installed = next(iter(importlib.metadata.distributions(name="vendorfuse")), None)
    versions = {"vendorfuse": installed.version if installed else "not installed", "python": platform.python_version()}
    versions |= {"torch": str(torch.__version__), "triton": triton.__version__}
    versions |= {stack: number for stack in ("cuda", "hip", "maca") if (number := getattr(torch.version, stack, None))}
    return {"device": name, "detected": targets.detect(device).name, "target": target.name, "mode": mode} | versions


def _check(example: Example, target: Target, device: torch.device) -> Iterator[Result]:
    """Each dtype in another size class. On a device, the usual size is timed."""
    is_real = device.type != "cpu"
    usual = (ELEMENTS // example.width if is_real else 4, example.width)
    for (rows, width), dtype in ((usual, torch.bfloat16), (RAGGED, torch.float16), (WIDE, torch.float32)):
        sample = example.sample(rows, min(width, example.max_width), dtype)
        args = sample.tensors(lambda spec: torch.empty(spec.shape, dtype=spec.dtype, device="meta"), backward=False)
        if availability.why_unsupported(args, sample.config, target):  # its reference would be compared with itself
            sample = example.sample(rows, target.widest_row, dtype)
        fault = self_check.compare(sample, target.name, device, backward=True)
        is_timed = is_real and (rows, width) == usual and not fault
        times = _times_us(example.timed or sample, target, device) if is_timed else []
        *leading, last = sample.args[0].shape  # an op for a few rows takes fewer than it was offered
        yield Result(example.name, (math.prod(leading), last), dtype_name(dtype), fault, *times)


def _times_us(sample: Sample, target: Target, device: torch.device) -> list[float | None]:
    by_host = [_time_us(sample, name, device) for name in (target.name, "cpu")]
    try:
        timing = _against_inductor(sample, target, device)
    except Exception as error:  # a vendor's stack may lack Inductor, or the device's clock
        print(f"vendorfuse: {fallback.reason('timing against Inductor', error)}", file=sys.stderr)
        return by_host
    return [*by_host, timing.us or None, timing.baseline_us or None]


def _against_inductor(sample: Sample, target: Target, device: torch.device) -> Timing:
    """Inductor compiles the op's reference. A decode linear is timed as a compile would time it."""
    if op_of(sample.config).search_on(target):
        return chain.measure(sample, target.name, device, against_reduction=False)
    torch.compiler.reset()
    args = self_check.arguments(sample, device, backward=True)
    overload, settings = op_of(sample.config).overload, (sample.config.to_json(), self_check.unguarded("cpu").to_json())
    compiled = torch.compile(lambda *args: overload(*args, *settings), fullgraph=True, dynamic=False)
    works: dict[str, Implementation] = {"ours": call, "inductor": lambda args, config, tag: compiled(*args)}
    steps = {name: autotune.forward_and_backward(work, args, sample, target.name) for name, work in works.items()}
    times = autotune.cold_us(steps, device)
    return Timing.of(times["ours"], times["inductor"])


def _time_us(sample: Sample, target: str, device: torch.device) -> float | None:
    """By the host's clock, which every vendor has. The `cpu` target runs the op's reference on the device."""
    step = autotune.forward_and_backward(call, self_check.arguments(sample, device, backward=True), sample, target)
    wait = functools.partial(torch.get_device_module(device).synchronize, device)
    try:
        timer.host_ms(step, 1, wait)
    except RuntimeError:  # the device's PyTorch lacks an op of the reference, such as a cast to fp8
        return None
    return round(1e3 * statistics.median(timer.host_ms(step, 10, wait) for _ in range(3)), 1)


def _table(results: list[Result]) -> str:
    rows: list[list[Any]] = [[r.pattern, "{}x{}".format(*r.shape), r.dtype, r.fault or "ok"] for r in results]
    if not any(result.us for result in results):
        return tabulate(rows, ["pattern", "shape", "dtype", "result"])
    rows = [[*row, r.device_us, r.inductor_us, r.us, r.eager_us] for row, r in zip(rows, results)]
    times = ["device us", "Inductor us", "host us", "eager us"]
    return tabulate(rows, ["pattern", "shape", "dtype", "result", *times])
