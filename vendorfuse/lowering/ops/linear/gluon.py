"""A target's own GEMM. Its module here has a `why_unfit`, a `launch` and `LEAVES_MARGIN`."""

import importlib
from typing import Any

import torch

from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.linear.config import GemmArgs, GemmConfig
from vendorfuse.lowering.targets.base import Target


def of(target: Target) -> Any:
    return importlib.import_module(f"{__package__}.{target.gluon}")


def why_unfit(target: Target, args: GemmArgs) -> str | None:
    """Why the plain kernel would have to stand in for it."""
    if not target.gluon:
        return None
    from vendorfuse.kernels.compat import VERSION

    if VERSION < (3, 6):
        return f"the Gluon GEMM needs Triton 3.6 or newer, not {VERSION[0]}.{VERSION[1]}"
    if args.a.dtype not in (torch.float16, torch.bfloat16):
        return f"the Gluon GEMM does not take {dtype_name(args.a.dtype)}"
    return of(target).why_unfit(args)


def estimate(target: Target, args: GemmArgs, config: GemmConfig) -> float | str:
    """Its speed-up over the BLAS and a pass, by the figures of a proven target; or why there is none."""
    if not (target.proven and target.gluon):
        return f"its kernel has not been timed on {target.name}"
    if reason := why_unfit(target, args):
        return reason
    found = of(target).speed_up(target, args, config)
    return found if found >= 1.02 else f"at this size, we expect {found:.2f} times the vendor library's speed"
