"""A router that the kernels can repeat from its logits: a softmax and a top-k, in either order."""

from typing import NamedTuple

from vendorfuse.compiler.ir.value import Value, reduced_dims, same_shape, sizes
from vendorfuse.compiler.ir.walk import uncast, walk_back
from vendorfuse.compiler.patterns.experts.bounds import keeps_indices
from vendorfuse.compiler.patterns.experts.strides import equals
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.ops.experts.config import Router

MAX_EXPERTS = 1024  # a warp holds a token's logits in its registers


class Routing(NamedTuple):
    logits: Value
    router: Router


def read(indices: Value, weights: Value, experts: int, top_k: int) -> Routing | None:
    topk = walk_back(indices, keeps_indices)[-1]
    if not (topk.op == "topk" and topk.output == 1 and topk.args["largest"] and _is_along_rows(topk)):
        return None
    scores = topk.args["self"]
    if (sizes(scores)[-1], sizes(topk)[-1]) != (experts, top_k) or experts > MAX_EXPERTS:
        return None

    def is_top(value: Value) -> bool:
        top = equals(value)[-1]
        return top.op == "topk" and top.node is topk.node and top.output == 0 and same_shape(value.shape, top.shape)

    last = equals(weights)[-1]
    if last.op == "_softmax" and _is_along_rows(last) and is_top(last.operands[0]):
        return Routing(uncast(scores), Router(top_k, renormalised=True))
    renormalised = _divides_by_sum(last)
    *casts, softmax = walk_back(scores, lambda v: v.is_cast)
    roundings = {dtype_name(value.dtype) for value in (*casts, softmax) if value.dtype.itemsize == 2}
    if softmax.op != "_softmax" or not _is_along_rows(softmax) or len(roundings) > 1:
        return None
    if not is_top(last.operands[0] if renormalised else last):
        return None
    return Routing(uncast(softmax.operands[0]), Router(top_k, renormalised, *roundings))


def _is_along_rows(value: Value) -> bool:
    return bool(value.shape) and value.args["dim"] in (-1, len(value.shape) - 1)


def _divides_by_sum(value: Value) -> bool:
    if value.op != "div" or len(value.operands) != 2 or value.args.get("rounding_mode"):
        return False
    terms, divisor = value.operands
    total = equals(divisor)[-1]
    return (
        total.op == "sum"
        and reduced_dims(total) == (len(terms.shape) - 1,)
        and same_shape(total.operands[0].shape, terms.shape)
        and same_shape(divisor.shape, (*terms.shape[:-1], 1))
        and equals(total.operands[0])[-1] is equals(terms)[-1]
    )
