"""Experts spelled with a grouped GEMM: the pairs are sorted by expert, multiplied, and put back in their order."""

import torch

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
    """The rows that `index_copy` puts back in their order before a sort, and that sort's permutation."""
    if value.op != "index_copy" or len(value.shape) != 2 or value.args["dim"] % 2:
        return None
    order, rows = value.args["index"], value.args["source"]
    return (rows, order) if order.op == "sort" and order.output == 1 and sizes(rows) == sizes(value) else None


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
