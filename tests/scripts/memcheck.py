"""Run every op's examples on ragged shapes under compute-sanitizer's memcheck: `python -m tests.scripts.memcheck`.

An argument picks the examples whose names contain it.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import vendorfuse
from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering.runtime import self_check

ROOT = Path(__file__).parents[2]
# Tiles that end inside the rows and inside the width: alone, whole, looped over, and in two launches.
SHAPES = [(1, 2), (3, 31), (37, 96), (7, 1001), (517, 130), (4099, 288), (5, 4098), (3, 20032), (2, 70001), (1, 300032)]
DTYPES = torch.bfloat16, torch.float32
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or a stray access lands in the allocator's own block


def launch_all(only, device):
    target = vendorfuse.targets.target_of(device)
    for example in (example for example in fused_ops.examples(target) if only in example.name):
        ran = 0
        for rows, width in (shape for shape in SHAPES if shape[1] <= example.max_width):
            for dtype in DTYPES:
                sample = example.sample(rows, width, dtype)
                try:
                    self_check.caller(sample, "cpu")(*self_check.arguments(sample, torch.device("cpu"), backward=False))
                except RuntimeError:  # its groups do not divide the width
                    continue
                self_check.run(
                    self_check.caller(sample, target.name), self_check.arguments(sample, device, backward=True)
                )
                torch.get_device_module(device).synchronize()
                ran += 1
        print(f"{example.name}: {ran} calls", flush=True)
        assert ran >= 2 * len(DTYPES)


def sanitized(tool, *arguments, flags=(), **settings):
    """Run Python under that tool of compute-sanitizer."""
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}{os.pathsep}/usr/local/cuda/bin")
    assert sanitizer, "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit"
    # Loading libraries makes CUDA calls that are expected to fail, and Triton's compilers need no watching.
    flags = "--error-exitcode=1", "--report-api-errors=no", "--target-processes=application-only", *flags
    env = os.environ | (UNCACHED if tool == "memcheck" else {}) | {"UNDER_MEMCHECK": "1"}
    return subprocess.run(
        [sanitizer, f"--tool={tool}", *flags, sys.executable, *arguments], env=env, cwd=ROOT, **settings
    )


def main(only=""):
    if os.environ.get("UNDER_MEMCHECK"):
        return launch_all(only, torch.device("cuda"))
    return sanitized("memcheck", "-m", "tests.scripts.memcheck", only).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
