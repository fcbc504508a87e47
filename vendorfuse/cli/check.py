"""Run every kernel against its reference on this machine's device, and time it against eager.

Without a device the kernels run under Triton's interpreter. Exits with 1 if a result is wrong.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate

from vendorfuse.benchmark.errors import UsageError
from vendorfuse.compiler.options import parse
from vendorfuse.lowering import availability, catalogue, self_check, targets
from vendorfuse.lowering.fused_op import Input, Probe, dtype_name
from vendorfuse.lowering.targets.base import Target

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help=f"default: VENDORFUSE_TARGET, this machine's device, or {INTERPRETED_TARGET}")
    parser.add_argument("--only", metavar="TEXT", default="", help="the patterns whose names contain this")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    device = _device()
    target = _target(args.target, device)
    entries = [entry for entry in catalogue.entries(target) if _folded(args.only) in _folded(entry.name)]
    if not entries:
        names = ", ".join(entry.name for entry in catalogue.entries(target))
        raise UsageError(f"no pattern's name contains {args.only!r}; the names: {names}")
    if device.type == "cpu" and not availability.interpreting() and not availability.triton_problem():
        return _under_the_interpreter(args)
    if reason := availability.why_not_runnable(target, device):
        raise UsageError(reason)

    about = _about(device, target)
    if not args.json:
        print(tabulate(about.items(), tablefmt="plain", disable_numparse=True), end="\n\n", flush=True)
    results = [result for entry in entries for result in _check(entry, target, device)]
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


def _check(entry: catalogue.Entry, target: Target, device: torch.device) -> Iterator[Result]:
    """Each dtype in another size class. On a device, the usual size is timed."""
    is_real = device.type != "cpu"
    usual = (ELEMENTS // entry.width if is_real else 4, entry.width)
    for (rows, width), dtype in ((usual, torch.bfloat16), (RAGGED, torch.float16), (WIDE, torch.float32)):
        probe = entry.probe(rows, min(width, entry.widest), dtype)
        if _is_too_large(probe, target):  # its definition would be compared with itself
            probe = entry.probe(rows, target.widest_row, dtype)
        fault = self_check.compare(probe, target.name, device, backward=True)
        is_timed = is_real and (rows, width) == usual and not fault
        times = [_time_us(probe, name, device) for name in (target.name, "cpu")] if is_timed else []
        yield Result(entry.name, _shape(probe), dtype_name(dtype), fault, *times)


def _is_too_large(probe: Probe, target: Target) -> bool:
    args = probe.tensors(lambda wanted: torch.empty(wanted.shape, dtype=wanted.dtype, device="meta"), backward=False)
    tensors = [arg if torch.is_tensor(arg) else None for arg in args]
    return probe.variant.why_too_large(target, tensors) is not None


def _shape(probe: Probe) -> tuple[int, int]:
    """The rows and the width of its first input. An op for a few rows takes fewer than it was offered."""
    *leading, width = next(arg for arg in probe.arguments if isinstance(arg, Input)).shape
    return math.prod(leading), width


def _time_us(probe: Probe, target: str, device: torch.device) -> float | None:
    """By the host's clock, which every vendor has. The `cpu` target runs the op's definition on the device."""
    args = self_check.arguments(probe, device, backward=True)
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]

    def calls(count: int) -> float:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            if results := [result for result in probe.call(target, *args) if result.requires_grad]:
                torch.autograd.grad(results, leaves, [result.detach() for result in results], allow_unused=True)
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) * 1e6 / count

    with self_check.switched_off():
        try:
            calls(1)
        except RuntimeError:  # the device's PyTorch lacks an op of the definition, such as a cast to fp8
            return None
        return round(statistics.median(calls(10) for _ in range(3)), 1)


def _table(results: list[Result]) -> str:
    rows: list[list[Any]] = [[r.pattern, "{}x{}".format(*r.shape), r.dtype, r.fault or "ok"] for r in results]
    if not any(result.us for result in results):
        return tabulate(rows, ["pattern", "shape", "dtype", "result"])
    rows = [[*row, result.us, result.eager_us] for row, result in zip(rows, results)]
    return tabulate(rows, ["pattern", "shape", "dtype", "result", "us", "eager us"])
