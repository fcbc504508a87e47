"""What the down projection reads: an activation of one projection, which may gate another or its own other half."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from vendorfuse.compiler.ir.algebra import nearby_operands
from vendorfuse.compiler.ir.value import Value, constant, count
from vendorfuse.compiler.patterns import activation
from vendorfuse.compiler.patterns.experts.projection import Projection
from vendorfuse.compiler.patterns.experts.strides import coalesced, equals, sources
from vendorfuse.lowering.ops.activations import ACTIVATIONS, QUICK_GELU_SLOPE
from vendorfuse.lowering.ops.experts.config import Gating, Limits

Projections = Mapping[Value, Projection]  # by result

_ACTIVATIONS = ACTIVATIONS | {"quick_gelu": replace(ACTIVATIONS["quick_gelu"], logistic=(QUICK_GELU_SLOPE, 0.0))}
_CLAMPS = ("clamp", "clamp_min", "clamp_max")


class Hidden(NamedTuple):
    gate: Projection
    up: Projection | None  # if it has a weight of its own
    gating: Gating


class _Columns(NamedTuple):
    """All of a projection's, or one half of them."""

    projection: Projection
    half: int | None
    interleaved: bool
    limits: Limits


def read(value: Value, projections: Projections) -> Hidden | None:
    if (found := _activated(value, projections)) and found[1].half is None:
        return Hidden(found[1].projection, None, Gating(found[0], gate_limits=found[1].limits))
    product = equals(value)[-1]
    if product.op != "mul" or [count(side) for side in product.operands] != [count(product)] * 2:
        return None
    for first, second in zip(product.operands, product.operands[::-1]):
        shifted, offset = _unshifted(second)
        if not ((found := _activated(first, projections)) and (up := _columns(shifted, projections))):
            continue
        name, gate = found
        gating = Gating(name, gate.half, gate.interleaved, gate.limits, up.limits, offset)
        if gate.projection is not up.projection and gate.half is None and up.half is None:
            return Hidden(gate.projection, up.projection, gating)
        if gate.projection is up.projection and {gate.half, up.half} == {0, 1} and gate.interleaved == up.interleaved:
            return Hidden(gate.projection, None, gating)
    return None


def _activated(value: Value, projections: Projections) -> tuple[str, _Columns] | None:
    results = equals(value)
    for anchor in (step for step in nearby_operands(results[-1]) if step.op in activation.ANCHORS):
        found = activation.match(anchor, lambda x: bool(_columns(x, projections)), _ACTIVATIONS)
        if found and found.result in results and (columns := _columns(found.x, projections)):
            return found.name, columns
    return None


def _unshifted(value: Value) -> tuple[Value, float]:
    """What a constant is added to, and that constant."""
    total = equals(value)[-1]
    if total.op == "add" and constant(total.args["alpha"]) == 1 and (offset := constant(total.args["other"])):
        return total.operands[0], offset
    return value, 0.0


def _columns(value: Value, projections: Projections) -> _Columns | None:
    limits: Limits = None, None
    if (clamp := equals(value)[-1]).op in _CLAMPS:
        given = clamp.args.get("min"), clamp.args.get("max")
        limits = constant(given[0]), constant(given[1])
        if [limit is None for limit in limits] != [limit is None for limit in given]:
            return None
        value = clamp.operands[0]
    found = next((found for found in sources(value) if found.source in projections), None)
    if found is None:
        return None
    projection = projections[found.source]
    pairs, (half, is_odd) = projection.pairs, divmod(projection.width, 2)
    if found.is_whole:
        return _Columns(projection, None, False, limits)
    for interleaved, stride, second in () if is_odd else ((False, 1, half), (True, 2, 1)):
        if found.loops == coalesced((pairs, 2 * half), (half, stride)) and found.offset in (0, second):
            return _Columns(projection, found.offset // second, interleaved, limits)
    return None
