"""QuickGELU: whatever has the form  x * sigmoid(1.702 x)."""

from typing import Any

import sympy

from vendorfuse.compiler.ir.algebra import (
    EXP,
    SIGMOID,
    TANH,
    Algebra,
    form_lru_cache,
    is_arithmetic,
    is_close,
    nearby_operands,
)
from vendorfuse.compiler.ir.value import Value, same_shape
from vendorfuse.compiler.ir.walk import subgraph, uncast, walk_back
from vendorfuse.compiler.patterns.match import Match, Miss, last_complete
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.activations import QUICK_GELU_SLOPE
from vendorfuse.lowering.ops.quick_gelu import QuickGeluArgs, QuickGeluConfig

NAME = "quick_gelu"
ANCHORS = ("sigmoid", "silu", "exp", "exp2", "tanh")

MAX_FACTOR = 32  # in a spelling of an activation. The largest that one needs is 1 / 0.0357, in GELU's cubic term

X = sympy.Symbol("x", real=True)


def match(anchor: Value) -> Match | Miss | None:
    miss = None
    for value in nearby_operands(anchor.operands[0]):
        x = uncast(value)
        algebra = Algebra({x: X})
        if algebra.form(anchor.operands[0]).as_coeff_Mul()[1] != X:
            break
        results = []
        for result in algebra.grow(anchor):
            argument, factor = as_gate(algebra.form(result))
            if argument is None or not (slope := argument / X).is_Number or not same_shape(result.shape, x.shape):
                continue
            if is_close(slope, QUICK_GELU_SLOPE) and is_close(factor / X, 1):
                results.append(result)
            elif is_close(slope, QUICK_GELU_SLOPE) and not factor.has(X) and factor.has(*algebra.free_inputs):
                miss = miss or Miss(NAME, "the sigmoid is of another tensor than the one it scales", result)
            elif is_close(factor / X, 1) and not is_close(abs(slope), 1):  # a slope of 1 is SiLU
                miss = miss or Miss(NAME, f"the slope is {float(slope):.7g}, not {QUICK_GELU_SLOPE}", result)
        if results:
            result = last_complete(results, anchor)
            if algebra.largest_factor(subgraph([x], result)) > MAX_FACTOR:
                return Miss(NAME, "a factor that cancels later changes the range of its steps", result)
            return _describe(x, anchor, result)
    return miss


@form_lru_cache
def as_gate(form: Any) -> tuple[Any, Any]:
    """(argument, factor) if the form is  factor * sigmoid(argument)."""

    def is_logistic(term: Any) -> bool:
        return bool(term.is_Pow and term.exp == -1 and isinstance(term.base - 1, EXP))

    form = form.replace(is_logistic, lambda term: SIGMOID(-(term.base - 1).args[0]))
    form = sympy.expand(form.replace(TANH, lambda z: 2 * SIGMOID(2 * z) - 1))
    gates = form.atoms(SIGMOID)
    if len(gates) != 1:
        return None, None
    gate = gates.pop()
    factor = form / gate
    return (None, None) if factor.has(SIGMOID) else (gate.args[0], factor)


def _describe(x: Value, anchor: Value, result: Value) -> Match | Miss | None:
    interior = subgraph([x], result)
    if not all(same_shape(value.shape, x.shape) and is_arithmetic(value) for value in interior):
        return None
    if _is_glu(x, result):
        return Miss(NAME, "it is the gate of a GLU, whose other half comes from the same tensor", result)
    config = QuickGeluConfig(dtype=dtype_name(result.dtype), order=dim_order(result.tensor))
    rounds_once = all(value.dtype.itemsize > 2 for value in interior - {result})
    return Match((NAME,), config, QuickGeluArgs(x), anchor, result, rounds_like_eager=rounds_once)


def _is_glu(x: Value, result: Value) -> bool:
    def whole(half: Value) -> Value | None:
        part = walk_back(half, lambda v: is_arithmetic(v) and len(v.operands) == 1)[-1]
        return part.operands[0] if part.op in ("slice", "select", "split", "split_with_sizes", "unbind") else None

    if len(result.users) != 1 or result.users[0].op != "mul" or whole(x) is None:
        return False
    return any(other is not result and whole(other) is whole(x) for other in result.users[0].operands)


PATTERN = Pattern(NAME, anchors=ANCHORS, match=match)
