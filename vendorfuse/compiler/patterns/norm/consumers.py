"""The linears that read a norm's result."""

import torch
from torch.fx import Node

from vendorfuse.compiler.ir.trees import leaves
from vendorfuse.compiler.ir.value import Value, feeds_matmul
from vendorfuse.compiler.ir.view import is_shape_query


def matmul_uses(value: Value) -> int:
    """How often it is read, if only by matmuls. `y @ y` reads it twice, and sends a gradient for each."""
    calls = {user.node for user in value.users}
    # A call such as `type_as` depends on the value without reading it.
    others = {user for node in value.fx_nodes for user in node.users} - {*calls, *value.fx_nodes}
    if not (all(map(feeds_matmul, value.users)) and all(map(is_shape_query, others))):
        return 0
    args = (arg for call in calls for arg in leaves((call.args, call.kwargs)) if isinstance(arg, Node))
    return sum(arg in value.fx_nodes for arg in args)


def shared_cast(value: Value) -> torch.dtype | None:
    """The dtype to which all its users cast it from fp32, if they do."""
    casts = {user.dtype if user.is_cast else None for user in value.users}
    return casts.pop() if value.dtype.itemsize == 4 and len(casts) == 1 else None
