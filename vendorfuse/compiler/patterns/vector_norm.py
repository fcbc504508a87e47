"""Vector norms: torch's own, and whatever comes to  sum(|x|^p)^(1/p),  max |x|  or  min |x|.

The steps are read one by one: `algebra` has forms for small multiples of a half only, and here p is any number.
"""

import math
from typing import Any

import torch

from vendorfuse.compiler.ir.value import FLOATS, Value, reduced_dims
from vendorfuse.compiler.ir.walk import narrowed, source_of, subgraph, uncast, walk_back, walk_forward
from vendorfuse.compiler.patterns.match import Match, roundings_at
from vendorfuse.compiler.patterns.pattern import Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.vector_norm.config import VectorNormArgs, VectorNormConfig
from vendorfuse.torch_compat.sizes import hint, statically_known_true

NAME = "vector_norm"

_EXTREMES = {"amax": math.inf, "max": math.inf, "amin": -math.inf, "min": -math.inf}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


def match(reduction: Value) -> Match | None:
    operand = reduction.operands[0]
    if operand.dtype not in FLOATS or reduction.dtype not in FLOATS:
        return None
    if all(statically_known_true(operand.shape[dim] == 1) for dim in reduced_dims(reduction)):
        return None  # nothing is reduced
    if reduction.op == "linalg_vector_norm":
        p = float(hint(reduction.args["ord"]))
        return None if math.isnan(p) else _describe(uncast(operand), reduction, reduction, p)

    x, is_absolute = _magnitude(operand)
    if reduction.op in ("max", "min"):  # along a dim, they send the gradient to one of the ties only
        is_whole = is_absolute and len(reduction.args) == 1
        return _describe(x, reduction, reduction, _EXTREMES[reduction.op]) if is_whole else None
    if reduction.op in _EXTREMES:
        return _describe(x, reduction, reduction, _EXTREMES[reduction.op], by_hand=True) if is_absolute else None
    if torch.promote_types(operand.dtype, reduction.dtype) != reduction.dtype:
        return None
    return _describe(x, reduction, reduction, 1.0) if is_absolute else _root_of_powers(reduction)


def _magnitude(value: Value) -> tuple[Value, bool]:
    """The tensor whose magnitudes `value` has, and whether the signs are gone."""

    def keeps_magnitude(step: Value) -> bool:
        return step.is_exact_cast or (step.op == "abs" and step.operands[0].dtype in FLOATS)

    steps = walk_back(value, keeps_magnitude)[:-1]
    return source_of(value, keeps_magnitude), any(step.op == "abs" for step in steps)


def _exponent(value: Value) -> float | None:
    """If `value` is a constant power of its operand."""
    if value.op == "pow" and isinstance(value.args["self"], Value):
        exponent = hint(value.args["exponent"])
        return float(exponent) if isinstance(exponent, (int, float)) and math.isfinite(exponent) else None
    if value.op == "mul" and len(value.operands) == 2:
        return 2.0 if _magnitude(value.operands[0]) == _magnitude(value.operands[1]) else None
    return _EXPONENTS.get(str(value.op))


def _root_of_powers(total: Value) -> Match | None:
    terms = walk_back(total.operands[0], lambda value: value.is_cast)
    p = _exponent(terms[-1])
    if not p or p == 1:
        return None
    x, is_absolute = _magnitude(terms[-1].operands[0])
    if x.dtype not in FLOATS or not (is_absolute or p % 2 == 0):
        return None
    sums = walk_forward(total, lambda value: value.is_cast)
    for root in sums[-1].users:
        if math.isclose((_exponent(root) or 0) * p, 1, rel_tol=1.2e-7):
            roundings = roundings_at("sum", *sums) + roundings_at("term", *terms)
            return _describe(x, total, root, p, by_hand=True, roundings=roundings)
    return None


def _describe(x: Value, reduction: Value, result: Value, p: float, **fields: Any) -> Match:
    result = narrowed(result)
    keepdim = bool(reduction.args.get("keepdim"))
    config = VectorNormConfig(dtype_name(result.dtype), p=p, dims=reduced_dims(reduction), keepdim=keepdim, **fields)
    numbers = [value.args.get(name) for value in subgraph([x], result) for name in ("ord", "exponent")]
    symbolic = tuple(number for number in numbers if isinstance(number, torch.SymInt))
    return Match((NAME,), config, VectorNormArgs(x), reduction, result, assumed_sizes=symbolic)


PATTERN = Pattern(NAME, anchors=("linalg_vector_norm", "sum", *_EXTREMES), match=match)
