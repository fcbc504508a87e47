"""Let a norm do, for the linears that read it, what Inductor would have fused into it.

That is autocast's cast of their input in the forward, and the sum of their gradients in the backward.
"""

import dataclasses

from torch.fx import Node

from vendorfuse.compiler.aten_view import AtenView, is_shape_query
from vendorfuse.compiler.patterns.match import Match, Norm
from vendorfuse.compiler.trees import leaves
from vendorfuse.compiler.values import MATMULS, Value
from vendorfuse.lowering.fused_op import dtype_name


def feeds_matmul(reader: Value) -> bool:
    """Whether this is a matmul, or a cast or a view on the way to one inside the same call."""
    if reader.op in MATMULS:
        return True
    passes_on = (reader.is_cast or reader.is_view) and bool(reader.readers)
    return passes_on and all(later.node is reader.node and feeds_matmul(later) for later in reader.readers)


def linears(match: Match) -> list[Node]:
    """The calls that read the result, if they are all matmuls."""
    result = match.result
    calls = list(dict.fromkeys(reader.node for reader in result.readers))
    # A call such as `type_as` depends on the result without reading it.
    others = {user for name in result.names for user in name.users} - {*calls, *result.names}
    return calls if all(map(feeds_matmul, result.readers)) and all(map(is_shape_query, others)) else []


def _uses(call: Node, value: Value) -> int:
    """`y @ y` has two, each with a gradient of its own."""
    return sum(arg in value.names for arg in leaves((call.args, call.kwargs)) if isinstance(arg, Node))


def serve(view: AtenView, match: Match) -> Match:
    calls = linears(match)
    if (
        not isinstance(match, Norm)
        or match.variant.quant
        or not calls
        or match.views
        or view.writes_after(match.result)
    ):
        return match
    variant = match.variant
    if match.result.requires_grad:
        # Ranks would reduce each of a DTensor's gradients apart, and in 16 bits.
        if match.result.subclass is not None:
            return match
        variant = dataclasses.replace(variant, readers=sum(_uses(call, match.result) for call in calls))
    casts = {reader.dtype if reader.is_cast else None for reader in match.result.readers}
    if match.result.dtype.itemsize == 4 and len(casts) == 1 and (dtype := casts.pop()) is not None:
        variant = dataclasses.replace(variant, dtype=dtype_name(dtype))
    return dataclasses.replace(match, variant=variant)
