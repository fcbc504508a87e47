"""One linear of the experts: each row is multiplied by the matrix that its index picks from a stack."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vendorfuse.compiler.ir.value import Value
from vendorfuse.compiler.ir.walk import source_of, walk_forward
from vendorfuse.compiler.patterns.experts.strides import Factor, coalesced, count, equals, factors, sizes
from vendorfuse.compiler.patterns.linear.matmul import is_sum


class Gather(NamedTuple):
    """stack[indices]"""

    stack: Value
    indices: Value  # before any reshapes


@dataclass(frozen=True)
class Projection:
    """Its result has a row of `width` for each pair of a token and one of its experts."""

    anchor: Value
    result: Value
    rows: tuple[Factor, ...]  # what it multiplies, and the sources of that
    indices: Value
    weight: Value
    transposed: bool  # each expert's matrix is [in, out]
    width: int
    depth: int
    bias: Value | None = None

    @property
    def pairs(self) -> int:
        return count(self.indices)

    def inputs(self, repeats: int) -> list[Value]:
        """The values of which it reads each row for this many pairs in turn, nearest first."""
        rows, depth = self.pairs // repeats, self.depth
        wanted = coalesced((rows, depth), (repeats * self.width, 0)), coalesced((depth, 1))
        return [x.source for x in self.rows if (x.kept, x.summed) == wanted and count(x.source) == rows * depth]


def gather(value: Value) -> Gather | None:
    if value.op == "index" and len(value.args["indices"]) == 1:
        indices = value.args["indices"][0]
    elif value.op == "index_select" and value.shape and value.args["dim"] % len(value.shape) == 0:
        indices = value.args["index"]
    else:
        return None
    is_integer = indices.dtype in (torch.int32, torch.int64)
    return Gather(value.args["self"], source_of(indices, lambda v: v.is_reshape)) if is_integer else None


def read(product: Value) -> Projection | None:
    """Without its bias."""
    sides = factors(product)
    for weights, rows in zip(sides, sides[::-1]):
        if not (weights and (found := gather(weights[-1].source))) or len(found.stack.shape) != 3:
            continue
        pairs, (outer, inner) = count(found.indices), sizes(found.stack)[1:]
        for transposed, out, into in ((False, (outer, inner), (inner, 1)), (True, (inner, 1), (outer, inner))):
            if weights[-1][1:] == (coalesced((pairs, outer * inner), out), coalesced(into)):
                return Projection(
                    product, product, tuple(rows), found.indices, found.stack, transposed, out[0], into[0]
                )
    return None


def with_bias(projection: Projection) -> Projection:
    for step in next_steps(projection.result):
        if is_sum(step) and (bias := _gathered_vector(step, projection)):
            return replace(projection, result=step, bias=bias)
    return projection


def next_steps(value: Value) -> list[Value]:
    """What reads the value, or the views and casts of it that have no other reader."""
    return walk_forward(value, lambda v: v.is_reshape or v.is_cast or bool(v.permutation))[-1].users


def _gathered_vector(step: Value, projection: Projection) -> Value | None:
    """The stack of vectors, if the step combines each row of the result with its own expert's."""
    if any(count(operand) != count(step) for operand in step.operands):
        return None
    for own, other in zip(step.operands, step.operands[::-1]):
        found = gather(equals(other)[-1])
        if found and found.indices is projection.indices and projection.result in equals(own):
            return found.stack if sizes(found.stack)[0] == sizes(projection.weight)[0] else None
    return None
