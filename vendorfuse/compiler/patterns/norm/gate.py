"""A gate on a norm: silu(g) or sigmoid(g) multiplies its input, as in Mamba2, or its result, as in Qwen3-Next."""

import dataclasses
from collections.abc import Iterator

from vendorfuse.compiler.ir.algebra import nearby_operands
from vendorfuse.compiler.ir.value import FLOATS, Value, same_shape
from vendorfuse.compiler.ir.walk import narrowed, uncast, walk_back, walk_forward
from vendorfuse.compiler.patterns.match import roundings_at
from vendorfuse.compiler.patterns.norm.match import NormMatch, of_norms
from vendorfuse.compiler.patterns.pattern import Earlier, Pattern
from vendorfuse.lowering.config import dtype_name

NAME = "gate"


def extend_before(norm: NormMatch, earlier: Earlier) -> Iterator[NormMatch]:
    steps = walk_back(norm.args.x, lambda v: v.is_cast)
    product = steps[-1]
    if product.op == "mul" and all(norm.interior.union(steps).issuperset(step.users) for step in steps):
        for x, gated in _gated(norm, product, product.operands):
            yield dataclasses.replace(
                gated, patterns=(NAME, *norm.patterns), args=gated.args._replace(x=uncast(x)),
                config=gated.config_with(roundings_at("input", *steps), gate_first=True),
            )  # fmt: skip


def extend_after(norm: NormMatch, earlier: Earlier) -> Iterator[NormMatch]:
    steps = walk_forward(norm.result, lambda v: v.is_cast or v.is_reshape)
    only_reshapes = all(view.is_reshape for view in norm.views)
    if len(steps[-1].users) == 1 and only_reshapes and (product := steps[-1].users[0]).op == "mul":
        for _, gated in _gated(norm, product, steps[-1:]):
            result = narrowed(product)
            config = gated.config_with(
                roundings_at("normed", *steps), dtype=dtype_name(result.dtype), order=norm.order_for(result)
            )
            yield dataclasses.replace(gated, patterns=(*norm.patterns, NAME), config=config, result=result, views=())


def _gated(norm: NormMatch, product: Value, tensors: list[Value]) -> Iterator[tuple[Value, NormMatch]]:
    """Each of `tensors` that the product multiplies by an activation, and the norm with that gate."""
    is_elementwise = all(v.dtype in FLOATS and same_shape(v.shape, product.shape) for v in product.operands)
    if norm.args.gate or len(product.operands) != 2 or not is_elementwise:
        return
    for tensor, factor in (product.operands, product.operands[::-1]):
        steps = walk_back(factor, lambda v: v.is_cast)
        name, gate = _activation(steps[-1])
        # A gate that is computed from the tensor makes the product an activation of its own.
        if tensor in tensors and gate and gate.dtype in FLOATS and uncast(tensor) not in nearby_operands(gate):
            yield tensor, dataclasses.replace(
                norm, args=norm.args._replace(gate=gate),
                config=norm.config_with(roundings_at("activation", *steps), gate=name),
                rounds_like_eager=norm.rounds_like_eager and (steps[-1].op != "mul" or steps[-1].dtype.itemsize > 2),
            )  # fmt: skip


def _activation(value: Value) -> tuple[str | None, Value | None]:
    if value.op in ("silu", "sigmoid"):
        return value.op, uncast(value.operands[0])
    if value.op == "mul" and len(value.operands) == 2:
        for gate, other in (value.operands, value.operands[::-1]):
            if other.op == "sigmoid" and uncast(other.operands[0]) is uncast(gate):
                return "silu", uncast(gate)
    return None, None


BEFORE = Pattern(NAME, extend=of_norms(extend_before))
AFTER = Pattern(NAME, extend=of_norms(extend_after))
