"""The activations of a GEMM's epilogue besides QuickGELU: torch's own calls, and whatever has their forms."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vendorfuse.compiler.algebra import Algebra, is_arithmetic, is_close, nearby_operands
from vendorfuse.compiler.patterns import quick_gelu
from vendorfuse.compiler.patterns.match import last_complete
from vendorfuse.compiler.patterns.quick_gelu import X, as_gate
from vendorfuse.compiler.values import Value, between, same_shape, uncast

ANCHORS = (*quick_gelu.ANCHORS, "gelu", "relu")

# Each is  x * sigmoid(a x + b x^3).
_CUBICS = {"silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))}


class Activation(NamedTuple):
    name: str
    x: Value
    result: Value


def match(anchor: Value, is_wanted: Callable[[Value], bool]) -> Activation | None:
    """Of an input that `is_wanted`."""
    operand = anchor.operands[0]
    if anchor.op in ("gelu", "silu", "relu") and is_wanted(operand):
        return Activation("gelu_tanh" if anchor.args.get("approximate") == "tanh" else anchor.op, operand, anchor)
    x = next((uncast(value) for value in nearby_operands(operand) if is_wanted(value)), None)
    if x is None or anchor.op in ("gelu", "relu"):
        return None
    algebra = Algebra({x: X})
    names = {result: name for result in algebra.grow(anchor) if (name := _name(algebra.form(result)))}
    if not names:
        return None
    result = last_complete(list(names), anchor)
    steps = between([x], result)
    is_elementwise = all(same_shape(value.shape, x.shape) and is_arithmetic(value) for value in steps)
    if not is_elementwise or algebra.largest_factor(steps) > quick_gelu.MAX_FACTOR:
        return None
    return Activation(names[result], x, result)


def _name(form: Any) -> str | None:
    argument, factor = as_gate(form)
    if argument is None or not is_close(factor / X, 1):
        return None
    terms = argument.as_coefficients_dict()
    for name, (a, b) in _CUBICS.items():
        if terms.keys() <= {X, X**3} and is_close(argument.coeff(X, 1), a) and is_close(argument.coeff(X, 3), b):
            return name
    return None
