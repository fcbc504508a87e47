"""Elementwise ops of one tensor and constants, read as the steps of `lowering.rms_norm.quant`."""

from typing import Any

import torch

from vendorfuse.compiler.values import FLOATS, Value
from vendorfuse.lowering.fused_op import dtype_name
from vendorfuse.lowering.rms_norm.quant import Steps
from vendorfuse.torch_compat import hint


def constant(number: Any) -> float | None:
    """A finite fp32 number. A symbolic float stands at its present value; the rewrite guards on it."""
    value = hint(number) if isinstance(number, torch.SymFloat) else number
    return float(value) if isinstance(value, (int, float)) and abs(value) <= torch.finfo(torch.float32).max else None


def is_normal(number: float) -> bool:
    """Whether it is zero, or fp32 holds it and its reciprocal."""
    tiny = torch.finfo(torch.float32).tiny
    return number == 0 or tiny <= abs(number) <= 1 / tiny


def steps_of(value: Value) -> Steps | None:
    """What makes `value` of its operand, its rounding included; None if that is no such op."""
    if value.op is None or len(value.operands) != 1 or not {value.dtype, value.operands[0].dtype} <= set(FLOATS):
        return None
    detaches_nothing = value.op == "detach" and value.operands[0].names and not value.operands[0].requires_grad
    if value.is_reshape or value.is_exact_cast or detaches_nothing:
        return ()
    steps = _arithmetic(value)
    if steps is None or any(number is None for _, number in steps):
        return None
    return (*steps, (dtype_name(value.dtype), 0)) if value.dtype.itemsize == 2 else tuple(steps)


def is_step(value: Value) -> bool:
    return steps_of(value) is not None


def steps_along(values: list[Value]) -> Steps:
    return tuple(step for value in values for step in steps_of(value) or ())


def _arithmetic(value: Value) -> list[tuple[str, Any]] | None:
    op, args = str(value.op), value.args
    if value.is_cast:
        return []
    if op in ("reciprocal", "round", "floor", "trunc") and not args.get("decimals"):
        return [(op, 0)]
    if op in ("clamp", "clamp_min", "clamp_max"):
        return [(f"clamp_{end}", constant(args[end])) for end in ("min", "max") if args.get(end) is not None]
    if op not in ("mul", "div", "add") or constant(args.get("alpha", 1)) != 1 or args.get("rounding_mode"):
        return None
    number = constant(args["other"])
    if op == "div" and number and value.tensor.device.type == "cuda":  # eager multiplies there
        return [("mul", constant(1 / number))]
    return [(op, number)]
