"""A target's own GEMM. Its module here has a `why_unfit` and a `call`, and imports its kernel only for the call."""

import importlib
from typing import Any

import torch

from vendorfuse.lowering.fused_op import dtype_name
from vendorfuse.lowering.linear.variant import Epilogue, Operands
from vendorfuse.lowering.targets.base import Target


def why_unfit(target: Target, operands: Operands) -> str | None:
    """Why the plain kernel would have to stand in for it."""
    if not target.gluon:
        return None
    from vendorfuse.kernels.compat import VERSION

    if VERSION < (3, 6):
        return f"the Gluon GEMM needs Triton 3.6 or newer, not {VERSION[0]}.{VERSION[1]}"
    if operands.a.dtype not in (torch.float16, torch.bfloat16):
        return f"the Gluon GEMM does not take {dtype_name(operands.a.dtype)}"
    return _module(target).why_unfit(operands)


def expected(target: Target, operands: Operands, epilogue: Epilogue) -> float | str:
    """Its speed-up over the BLAS and a pass, by the figures of a proven target; or why there is none."""
    if not (target.proven and target.gluon):
        return f"its kernel has not been timed on {target.name}"
    if reason := why_unfit(target, operands):
        return reason
    found = _module(target).speed_up(target, operands, epilogue)
    return found if found >= 1.02 else f"at this size it is expected to run at {found:.2f} times its rival's speed"


def call(target: Target, operands: Operands, outputs: list[Any], epilogue: Epilogue) -> Any:
    return _module(target).call(target, operands, outputs, epilogue)


def _module(target: Target) -> Any:
    return importlib.import_module(f"{__package__}.{target.gluon}")
