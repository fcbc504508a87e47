"""One linear of the experts: each row is multiplied by the matrix that its index picks from a stack."""

from dataclasses import dataclass, replace

from vendorfuse.compiler.ir.value import Value, count, is_sum, sizes
from vendorfuse.compiler.ir.view import AtenView
from vendorfuse.compiler.ir.walk import narrowed, walk_forward
from vendorfuse.compiler.patterns.experts import weights
from vendorfuse.compiler.patterns.experts.strides import Factor, coalesced, equals, factors
from vendorfuse.compiler.patterns.match import Miss
from vendorfuse.compiler.patterns.quantized import dequant
from vendorfuse.compiler.patterns.quantized.dequant import QuantizedWeight
from vendorfuse.lowering.args import QUANTIZED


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
    quantized: QuantizedWeight | None = None  # `weight` then holds its codes

    @property
    def pairs(self) -> int:
        return count(self.indices)

    def inputs(self, repeats: int) -> list[Value]:
        """The values of which it reads each row for this many pairs in turn, nearest first."""
        rows, depth = self.pairs // repeats, self.depth
        wanted = coalesced((rows, depth), (repeats * self.width, 0)), coalesced((depth, 1))
        return [x.source for x in self.rows if (x.kept, x.summed) == wanted and count(x.source) == rows * depth]


def read(view: AtenView, product: Value) -> Projection | Miss | None:
    """Without what follows the product."""
    sides = factors(product)
    for side, rows in zip(sides, sides[::-1]):
        if not (side and (found := weights.matrices(side[-1].source))):
            continue
        source, kept, summed = side[-1]
        pairs, outer = count(found.indices), sizes(found.stack)[1]
        inner = count(source) // (pairs * outer)
        for transposed, out, into in ((False, (outer, inner), (inner, 1)), (True, (inner, 1), (outer, inner))):
            if (kept, summed) != (coalesced((pairs, outer * inner), out), coalesced(into)):
                continue
            quantized = weights.quantized(view, source, found, transposed) if found.stack.dtype in QUANTIZED else None
            if isinstance(quantized, str):
                return Miss(dequant.NAME, quantized, product)
            shape = transposed, out[0], into[0]
            return Projection(product, product, tuple(rows), found.indices, found.stack, *shape, quantized=quantized)
    return None


def with_scale_and_bias(projection: Projection) -> Projection:
    """The kernel rounds each of these to the product's dtype, so the graph must too."""
    if projection.quantized and not projection.quantized.scale:
        projection = _with_scale(projection, projection.quantized)
    for step in _next_steps(projection.result):
        if is_sum(step) and step.dtype == projection.anchor.dtype and (bias := _own_vector(step, projection, 1)):
            return replace(projection, result=step, bias=bias)
    return projection


def _with_scale(projection: Projection, weight: QuantizedWeight) -> Projection:
    """One for each column, or one for all."""
    for step in (step for step in _next_steps(projection.result) if step.op == "mul"):
        result = step if step.dtype == projection.anchor.dtype else narrowed(step)
        for block_rows, spread in ((1, 1), (0, projection.width)):
            format, scale = (
                replace(weight.format, block_rows=block_rows, group=0),
                _own_vector(step, projection, spread),
            )
            if scale and result.dtype == projection.anchor.dtype and (weight.zero is None or format == weight.format):
                scaled = replace(weight, scale=scale, format=replace(format, scales_product=True))
                return replace(projection, result=result, quantized=scaled)
    return projection


def _next_steps(value: Value) -> list[Value]:
    """What reads the value, or the views and casts of it that have no other reader."""
    return walk_forward(value, lambda v: v.is_reshape or v.is_cast or bool(v.permutation))[-1].users


def _own_vector(step: Value, projection: Projection, spread: int) -> Value | None:
    """A stack of vectors, if the step applies to each row its own expert's, with one value for `spread` columns."""
    for own, other in zip(step.operands, step.operands[::-1]):
        found = weights.gather(equals(other)[-1])
        is_column = sizes(other)[-1:] == (1,) and sizes(step)[-1] == spread
        fits = count(own) == count(step) == count(other) * spread and (spread == 1 or is_column)
        if found and fits and found.indices is projection.indices and projection.result in equals(own):
            is_whole = sizes(found.stack)[0] == sizes(projection.weight)[0] and found.stack.dtype.is_floating_point
            return found.stack if is_whole else None
    return None
