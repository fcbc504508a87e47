"""The residual add in front of a norm, seen through views, exact casts and inactive dropout."""

import dataclasses

from vendorfuse.compiler.patterns.match import Match
from vendorfuse.compiler.patterns.rms_norm import keeps_rows
from vendorfuse.compiler.values import FLOATS, Value, between, chain, downstream, origin, same_shape
from vendorfuse.lowering.fused_op import dtype_name
from vendorfuse.lowering.layout import dim_order
from vendorfuse.lowering.rms_norm import RMSNorm

NAME = "add"


def extend(norm: Match) -> Match | None:
    """The same match with the add that feeds it, if there is one."""
    variant = norm.variant
    if not isinstance(variant, RMSNorm):
        return None
    dims = variant.dims
    *steps, read = chain(norm.inputs[0], lambda v: v.is_exact_cast or keeps_rows(v, dims) or _moves_rows(v, dims))
    added = read.operands[0] if read.is_cast and read.operands[0].dtype.itemsize == 4 else read
    if not _is_plain_add(added):
        return None
    # An fp32 sum that only the cast reads is a narrow sum. Otherwise the norm alone sees it rounded.
    total = read if added.readers == [read] else added
    x, residual = (origin(operand, lambda v: v.is_exact_cast) for operand in added.operands)
    args = (x, residual, *norm.args[2:])
    weight = norm.args[2]
    if weight is not None and total in between([], weight, since=total.index):
        return None  # the weight is computed from the sum

    stored = _stored_sum(total, between([x, residual, weight], norm.result), norm.result)
    # The op works in the sum's shape, so the views between the two are repeated on its result.
    views = (*(step for step in reversed(steps) if not step.is_cast), *norm.views)
    roundings = (("sum" if read is total else "input", dtype_name(read.dtype)),) if read.dtype.itemsize == 2 else ()
    variant = dataclasses.replace(
        variant,
        order=dim_order(total.tensor) if stored or views else variant.order,
        roundings=roundings + variant.roundings,
        sum_dtype=dtype_name(stored.dtype) if stored else None,
    )
    return dataclasses.replace(
        norm, patterns=(NAME, *norm.patterns), variant=variant, args=args, views=views, total=stored
    )


def _is_plain_add(value: Value) -> bool:
    return (
        value.op == "add"
        and len(value.operands) == 2
        and isinstance(value.args["alpha"], (int, float))
        and value.args["alpha"] == 1
        and all(v.dtype in FLOATS and v.tensor.device == value.tensor.device for v in value.operands)
    )


def _moves_rows(value: Value, dims: int) -> bool:
    """A transpose that leaves the last `dims` dims alone."""
    rank = len(value.shape) if value.op in ("transpose", "permute") else 0
    if not rank:
        return False
    if value.op == "transpose":
        return max(value.args["dim0"] % rank, value.args["dim1"] % rank) < rank - dims
    return same_shape([dim % rank for dim in value.args["dims"][-dims:]], range(rank - dims, rank))


def _stored_sum(total: Value, interior: set[Value], result: Value) -> Value | None:
    """The value that the op must store for the sum's other readers."""
    if total.overwrites_visible:
        return None  # the graph's own add stays, to update the tensor
    outside = [r for value in downstream(total, interior) - {result} for r in value.readers if r not in interior]
    # Summed in fp32 and kept in fewer bits. A backward would need the bits that this drops.
    if len(outside) == 1 and not result.requires_grad:
        (kept,) = outside
        if kept.is_cast and kept.operands == [total] and kept.names and kept.dtype.itemsize == 2:
            return kept
    return total if outside else None
