"""Elementwise ops of one tensor and constants, read as the steps of `lowering.ops.norm.quant`."""

from typing import Any

from vendorfuse.compiler.ir.value import FLOATS, Value, constant
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.norm.quant import Steps


def steps_of(value: Value) -> Steps | None:
    """What makes `value` of its operand, its rounding included; None if that is no such op."""
    if value.op is None or len(value.operands) != 1 or not {value.dtype, value.operands[0].dtype} <= set(FLOATS):
        return None
    detaches_nothing = value.op == "detach" and value.operands[0].fx_nodes and not value.operands[0].requires_grad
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
