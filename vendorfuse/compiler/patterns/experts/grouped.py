"""Experts spelled with a grouped GEMM: the pairs are sorted by expert, multiplied, and put back in their order."""

from collections.abc import Sequence

import torch

from vendorfuse.compiler.ir.constants import counts_from_zero
from vendorfuse.compiler.ir.value import Value, constant, count, sizes
from vendorfuse.compiler.ir.walk import source_of, walk_back
from vendorfuse.compiler.patterns.experts.projection import Projection
from vendorfuse.compiler.patterns.experts.strides import Factor, coalesced, equals
from vendorfuse.compiler.patterns.experts.weights import gather

_COUNTS = (torch.int32, torch.int64, torch.float32)  # they hold any index, and any number of rows


def read(product: Value) -> Projection | None:
    """If each group ends where its expert's sorted indices do."""
    if product.op != "_grouped_mm" or len(product.operands) != 3 or not product.args["offs"]:
        return None
    rows, weight, ends = product.operands
    if (len(rows.shape), len(weight.shape)) != (2, 3) or ends.op != "cumsum" or len(ends.shape) != 1:
        return None
    (experts, depth, width), counts = sizes(weight), _before_casts(ends.operands[0])
    if counts.op != "histc" or [constant(counts.args[name]) for name in ("bins", "min", "max")] != [
        experts,
        0,
        experts - 1,
    ]:
        return None
    indices = _before_casts(counts.operands[0])
    is_sorted = indices.op == "sort" and indices.output == 0 and not indices.args["descending"]
    if not is_sorted or indices.dtype.is_floating_point or sizes(indices) != sizes(rows)[:1] or not count(product):
        return None
    loops = coalesced((count(indices), depth), (width, 0)), coalesced((depth, 1))
    return Projection(
        product, product, tuple(Factor(x, *loops) for x in equals(rows)), indices, weight, True, width, depth
    )


def _before_casts(value: Value) -> Value:
    return walk_back(value, lambda v: v.op == "_to_copy" and v.dtype in _COUNTS and v.operands[0].dtype in _COUNTS)[-1]


def restored(value: Value) -> tuple[Value, Value] | None:
    """The rows that the value puts back in their order before a sort, and that sort's permutation."""
    if found := gather(value):
        rows, order = found.stack, _inverted_by(found.indices)
    elif value.op == "index_copy" and len(value.shape) == 2 and value.args["dim"] % 2 == 0:
        rows, order = value.args["source"], value.args["index"]
    else:
        return None
    if not order or order.op != "sort" or order.output != 1 or len(value.shape) != 2:
        return None
    return (rows, order) if sizes(rows) == sizes(value) and sizes(order) == sizes(rows)[:1] else None


def _inverted_by(inverse: Value) -> Value | None:
    """The permutation p, for `p.argsort()` or for `inverse[p] = arange(len(p))`."""
    if inverse.op == "sort":
        return inverse.operands[0] if inverse.output == 1 and not inverse.args["descending"] else None
    if inverse.op != "index_put" or inverse.args["accumulate"] or len(inverse.args["indices"]) != 1:
        return None
    (order,), places = inverse.args["indices"], walk_back(inverse.args["values"], lambda v: v.is_reshape)[-1]
    return order if counts_from_zero(places) and sizes(places) == sizes(order) == sizes(inverse) else None


def before_sort(weights: Sequence[Factor], order: Value) -> list[Factor]:
    """For weights that are w[order]: those of w."""
    gathers = ((gather(factor.source), factor) for factor in weights)
    return [
        factor._replace(source=source)
        for found, factor in gathers
        if found and found.indices is order and sizes(found.stack)[0] == count(order)
        for source in equals(found.stack)
    ]


def unsorted_indices(projection: Projection, order: Value) -> Value | None:
    if projection.indices.op != "sort" or projection.indices.node is not order.node or projection.indices.output:
        return None
    return source_of(order.operands[0], lambda v: v.is_reshape)


def tokens(projection: Projection, order: Value, top_k: int) -> list[Value]:
    """x, if the projection reads x[order // top_k]."""
    for rows in projection.inputs(1):
        if (found := gather(rows)) and sizes(found.stack) == (projection.pairs // top_k, projection.depth):
            at = found.indices
            floors = at.op == "floor_divide" or (at.op == "div" and at.args.get("rounding_mode"))
            if floors and at.operands == [order] and constant(at.args["other"]) == top_k:
                return [found.stack]
    return []
