"""The activations of a GEMM's epilogue besides QuickGELU: torch's own calls, and whatever has their forms."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vendorfuse.compiler.ir.algebra import Algebra, is_arithmetic, is_close, nearby_operands
from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import subgraph, uncast
from vendorfuse.compiler.patterns import quick_gelu
from vendorfuse.compiler.patterns.match import last_complete
from vendorfuse.compiler.patterns.quick_gelu import X, as_gate
from vendorfuse.lowering.ops.activations import ACTIVATIONS, ActivationFunction

ANCHORS = (*quick_gelu.ANCHORS, *(function.aten_op for function in ACTIVATIONS.values() if function.aten_op))


class Activation(NamedTuple):
    name: str
    x: Value
    result: Value


def match(
    anchor: Value, is_wanted: Callable[[Value], bool], known: Mapping[str, ActivationFunction] = ACTIVATIONS
) -> Activation | None:
    """Of an input that `is_wanted`."""
    operand = anchor.operands[0]
    for name, function in known.items():
        if anchor.op == function.aten_op and function.aten_args.items() <= anchor.args.items() and is_wanted(operand):
            return Activation(name, operand, anchor)
    x = next((uncast(value) for value in nearby_operands(operand) if is_wanted(value)), None)
    if x is None or anchor.op not in quick_gelu.ANCHORS:
        return None
    algebra = Algebra({x: X})
    names = {result: found for result in algebra.grow(anchor) if (found := _name(algebra.form(result), known))}
    if not names:
        return None
    result = last_complete(list(names), anchor)
    steps = subgraph([x], result)
    is_elementwise = all(same_shape(value.shape, x.shape) and is_arithmetic(value) for value in steps)
    if not is_elementwise or algebra.largest_factor(steps) > quick_gelu.MAX_FACTOR:
        return None
    return Activation(names[result], x, result)


def _name(form: Any, known: Mapping[str, ActivationFunction]) -> str | None:
    argument, factor = as_gate(form)
    if argument is None or not is_close(factor / X, 1):
        return None
    if argument.as_coefficients_dict().keys() <= {X, X**3}:
        coefficients = argument.coeff(X, 1), argument.coeff(X, 3)
        for name, function in known.items():
            if function.logistic and all(map(is_close, coefficients, function.logistic)):
                return name
    return None
