"""A tensor divided by its own vector norm:  x / max(norm, eps)  as `F.normalize` has it, or  x / (norm + eps)."""

import math
from collections.abc import Iterator

from vendorfuse.compiler.ir.value import Value, is_normal, same_shape
from vendorfuse.compiler.ir.walk import narrowed, uncast, walk_forward
from vendorfuse.compiler.patterns import vector_norm
from vendorfuse.compiler.patterns.match import Match, roundings_at
from vendorfuse.compiler.patterns.norm.match import NormMatch
from vendorfuse.compiler.patterns.norm.steps import is_step, steps_along
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.ops.norm.config import NormArgs, NormConfig
from vendorfuse.lowering.ops.vector_norm.config import VectorNormConfig

_POINTS = {"term": "square", "sum": "mean"}  # a vector norm's names for those of the row kernel
_DIVISORS = {"clamp_min": "floored", "add": "shifted"}


def extend(match: Match, earlier: Earlier) -> Iterator[NormMatch]:
    norm, x = match.config, match.inputs[0]
    if not isinstance(norm, VectorNormConfig) or not 1 <= norm.p < math.inf or not norm.dims:
        return
    path = walk_forward(match.result, is_step)
    spread = walk_forward(path[-1], lambda v: v.op == "expand")[-1]
    if len(spread.users) != 1 or not _meets_its_rows(path[-1], x, norm.dims):
        return

    point, divisor, eps = "root", "shifted", 0.0
    roundings = {(_POINTS[at], dtype) for at, dtype in norm.roundings}.union(roundings_at("root", match.result))
    for name, number in steps_along(path[1:]):
        if name in ("float16", "bfloat16"):
            roundings.add((point, name))
        elif name in _DIVISORS and point == "root":
            point, divisor, eps = "divisor", _DIVISORS[name], number
        elif name == "reciprocal" and point != "scale":
            point = "scale"
        else:
            return

    (quotient,) = spread.users
    # The kernel multiplies by the reciprocal of the divisor.
    if is_normal(eps) and _is_scaled(quotient, x, spread, inverted=point == "scale"):
        result, rank, dims = narrowed(quotient), len(x.shape), len(norm.dims)
        config = NormConfig(
            dtype_name(result.dtype), dim_order(result.tensor), dims,
            axes=None if norm.dims == tuple(range(rank - dims, rank)) else norm.dims,
            roundings=tuple(sorted(roundings)), divisor=divisor, power=norm.p, subgradient=not norm.by_hand,
        )  # fmt: skip
        yield NormMatch(
            match.patterns, config, NormArgs(x, eps=eps), match.anchor, result, assumed_sizes=match.assumed_sizes
        )


def _meets_its_rows(statistic: Value, x: Value, dims: tuple[int, ...]) -> bool:
    padding = (1,) * (len(x.shape) - len(statistic.shape))
    return same_shape(padding + statistic.shape, (1 if dim in dims else size for dim, size in enumerate(x.shape)))


def _is_scaled(quotient: Value, x: Value, factor: Value, inverted: bool) -> bool:
    if quotient.op != ("mul" if inverted else "div") or quotient.args.get("rounding_mode"):
        return False
    operands = [operand if operand is factor else uncast(operand) for operand in quotient.operands]
    return same_shape(quotient.shape, x.shape) and (operands == [x, factor] or (inverted and operands == [factor, x]))


PATTERN = Pattern(vector_norm.NAME, extend=extend)
