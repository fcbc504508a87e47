"""Compile recorded launches for an NVIDIA or AMD GPU that need not be there. Needs Triton, and no driver."""

import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vendorfuse.lowering.runtime.recording import Descriptor, Dynamic, LaunchRecord, Pointer
from vendorfuse.lowering.targets.base import TritonTarget

_DIVISIBLE = ["tt.divisibility", 16]


@dataclass(frozen=True)
class Binary:
    language: str  # "ptx" or "amdgcn"
    assembly: str
    registers: int  # of each thread; VGPRs on AMD
    spilled_bytes: int  # of each thread
    shared_bytes: int


@dataclass(frozen=True)
class Failure:
    reason: str


def build(launches: Sequence[LaunchRecord], gpu: TritonTarget) -> list[Binary | Failure]:
    """One result for each launch.

    Another process compiles them, because this one may be interpreting, and because Triton aborts on some faults.
    """
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    results: list[Binary | Failure] = []
    while waiting := launches[len(results) :]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
            done = subprocess.run(command, input=pickle.dumps((waiting, gpu, folder)), env=env, capture_output=True)
            results += [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).iterdir())]
        if len(results) < len(launches):
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            results.append(Failure(f"the compiler ended with status {done.returncode}: {last_words}"))
    return results


def root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each call on the way."""
    return root_cause(error.__cause__) if error.__cause__ else f"{type(error).__name__}: {error}"


def example_of(descriptor: Descriptor) -> Any:
    """One of Triton's or Gluon's, for which a kernel is built alike."""
    compat = importlib.import_module(
        "vendorfuse.kernels.gluon.compat" if descriptor.in_gluon else "vendorfuse.kernels.compat"
    )
    return compat.descriptor(torch.empty(descriptor.block, dtype=descriptor.dtype, device="cpu"), descriptor.block)


def _serve() -> None:
    launches, gpu, folder = pickle.load(sys.stdin.buffer)
    for index, launch in enumerate(launches):
        result: Binary | Failure
        try:
            result = _compile(launch, gpu)
        except Exception as error:
            result = Failure(root_cause(error))
        Path(folder, f"{index:08}").write_bytes(pickle.dumps(result))


def _compile(launch: LaunchRecord, gpu: TritonTarget) -> Binary:
    from vendorfuse.kernels import compat

    kernel = getattr(importlib.import_module(launch.module), launch.kernel)
    compiled = compat.compile_for(gpu, kernel, *_specialisation(kernel, launch, gpu), launch.options)
    if gpu.backend == "hip":
        language, usage = "amdgcn", compiled.asm["amdgcn"]
        counts = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
    else:
        language, usage = "ptx", compat.resource_usage(compiled.asm["cubin"])
        counts = r"REG:(\d+)", r"STACK:(\d+)"
    registers, spilled = (int(re.findall(count, usage)[0]) for count in counts)
    return Binary(language, compiled.asm[language], registers, spilled, compiled.metadata.shared)


def _specialisation(kernel: Any, launch: LaunchRecord, gpu: TritonTarget) -> tuple[dict[str, str], dict[str, Any], Any]:
    """Types, constants and hints, as a launch by Inductor gives them. Without hints no load is wide."""
    from vendorfuse.kernels.compat import pointer_type, type_of

    given = launch.arguments | launch.constants
    types, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, given.get(parameter.name, parameter.default)
        is_fixed = isinstance(value, int) and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (is_fixed and value == 1):
            types[name], constants[name] = "constexpr", value
        elif isinstance(value, Pointer):
            types[name] = pointer_type(value.dtype)
            uses_buffers = gpu.backend == "hip" and value.within_2gib
            hints[index,] = [_DIVISIBLE] * value.aligned + [["tt.pointer_range", 32]] * uses_buffers
        elif isinstance(value, Descriptor):
            types[name] = type_of(example_of(value))
        elif isinstance(value, float):
            types[name] = "fp64"
        else:
            types[name] = "i32" if abs(value.example if isinstance(value, Dynamic) else value) < 2**31 else "i64"
            hints[index,] = [_DIVISIBLE] * (is_fixed and value % 16 == 0)
    return types, constants, hints
